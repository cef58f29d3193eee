//! Initialisers: pinned bits, pieces of a row, and distributions.

use sparsewire_store::optim::Init;

fn row(init: &Init, key: u64, dim: usize) -> Vec<f32> {
    let mut row = vec![f32::NAN; dim];
    init.fill(key, &mut row);
    row
}

/// Rows that were never pushed are not in checkpoints, so these values are part of the format.
#[test]
fn the_values_never_change() {
    let (uniform, normal) = (Init::uniform(-1.0, 1.0, 7), Init::normal(0.5, 2.0, 7));
    assert_eq!(
        [
            row(&uniform, 0, 3),
            row(&uniform, u64::MAX, 3),
            row(&normal, 0, 3),
            row(&normal, 1 << 63, 3)
        ],
        [
            [-0.3281355, 0.9003227, 0.4068228],
            [-0.2510805, 0.016884923, -0.72872365],
            [1.3471808, 0.24948105, -1.1590058],
            [-0.25494057, 0.34505123, 1.074191]
        ]
    );
    assert_eq!(row(&Init::zeros(), 1, 2), [0.0; 2]);
    assert_eq!(row(&Init::constant(0.25), 1, 2), [0.25; 2]);
}

#[test]
fn any_piece_of_a_row_equals_those_columns_of_the_whole() {
    for init in [Init::uniform(0.0, 1.0, 1), Init::normal(0.0, 1.0, 1)] {
        let whole = row(&init, 9, 12);
        for first in 0..=12 {
            for end in first..=12 {
                let mut piece = vec![f32::NAN; end - first];
                init.fill_from(9, first as u64, &mut piece);
                assert_eq!(piece, whole[first..end]);
            }
        }
    }
}

/// Samples along each of the three axes, with the regular steps that real keys have.
fn samples(init: impl Fn(u64) -> Init) -> [Vec<f32>; 4] {
    const COUNT: u64 = 100_000;
    [
        row(&init(0), 0, COUNT as usize),
        (0..COUNT).map(|key| row(&init(0), key, 1)[0]).collect(),
        (0..COUNT)
            .map(|key| row(&init(0), key << 32, 2)[1])
            .collect(),
        (0..COUNT)
            .map(|seed| row(&init(seed), seed, 1)[0])
            .collect(),
    ]
}

/// Kolmogorov and Smirnov's test at the 0.1% level, and no correlation between neighbours.
fn assert_drawn_from(values: Vec<f32>, cdf: impl Fn(f64) -> f64) {
    let mut ranks: Vec<f64> = values.into_iter().map(|value| cdf(value.into())).collect();
    let n = ranks.len() as f64;
    let covariance = ranks
        .windows(2)
        .map(|pair| (pair[0] - 0.5) * (pair[1] - 0.5))
        .sum::<f64>()
        / n;
    assert!(
        (12.0 * covariance).abs() < 4.0 / n.sqrt(),
        "covariance {covariance}"
    );
    ranks.sort_by(f64::total_cmp);
    let gaps = ranks
        .iter()
        .zip(0..)
        .map(|(rank, i)| (rank - f64::from(i) / n).abs());
    let distance = gaps.fold(0.0, f64::max);
    assert!(distance < 1.95 / n.sqrt(), "distance {distance}");
}

#[test]
fn uniform_values_are_uniform_and_in_range() {
    for values in samples(|seed| Init::uniform(-1.0, 3.0, seed)) {
        assert!(values.iter().all(|value| (-1.0..=3.0).contains(value)));
        assert_drawn_from(values, |x| (x + 1.0) / 4.0);
    }
}

#[test]
fn normal_values_are_normal() {
    for values in samples(|seed| Init::normal(1.0, 2.0, seed)) {
        assert_drawn_from(values, |x| libm::erfc((1.0 - x) / 2.0 / 2f64.sqrt()) / 2.0);
    }
}
