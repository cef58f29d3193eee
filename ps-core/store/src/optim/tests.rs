//! Every vector path that this CPU has gives the bits of the scalar one.

use std::io::Write;

use super::{Optimizer, kernels, vector};
use crate::simd::Isa;
use crate::{Counters, Dtype, Gradients, Layout, Pool, Reservation, Rounding, RowMut, Rows, Stamp};

/// The sets present, scalar first. Absent ones are reported past the test harness's capture.
fn instruction_sets(test: &str) -> Vec<Isa> {
    for name in Isa::all().filter_map(Result::err) {
        writeln!(
            std::io::stderr(),
            "skipped: {test} on {name}, which this CPU lacks"
        )
        .unwrap();
    }
    let sets: Vec<_> = Isa::all().flatten().collect();
    assert!(sets.len() >= 2);
    sets
}

fn lengths() -> impl Iterator<Item = usize> {
    (1..=67).chain([127, 128, 1001])
}

/// Mostly ordinary values, among zeros of both signs, subnormals and large ones.
fn values(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    let scales = [1.0, 1.0, 1.0, 1.0, 1e-3, 1e3, 1e-20, 1e-40, 0.0];
    (0..len)
        .map(|_| (rng.f32() - 0.5) * scales[rng.usize(..scales.len())])
        .collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn every_rule_has_the_same_bits_at_every_width() {
    let plain = [
        Optimizer::replace(),
        Optimizer::sgd(0.1),
        Optimizer::sgd(0.1).momentum(0.9),
        Optimizer::sgd(0.1)
            .momentum(0.9)
            .nesterov(true)
            .lr_in_momentum(true),
        Optimizer::adagrad(0.1),
        Optimizer::adagrad(0.1)
            .eps_in_sqrt(true)
            .initial_accumulator(0.1),
        Optimizer::row_wise_adagrad(0.1),
        Optimizer::adam(0.1),
        Optimizer::lazy_adam(0.1),
        Optimizer::adamw(0.1),
        Optimizer::ftrl(0.1)
            .l1(0.2)
            .l2(0.3)
            .initial_accumulator(0.0),
        Optimizer::ftrl(0.1).lr_power(-0.3),
        Optimizer::rmsprop(0.1),
        Optimizer::rmsprop(0.1).centered(true),
        Optimizer::rmsprop(0.1).momentum(0.5),
        Optimizer::rmsprop(0.1)
            .momentum(0.5)
            .centered(true)
            .eps_in_sqrt(true),
        Optimizer::adadelta(1.0),
        Optimizer::signum(0.1),
        Optimizer::signum(0.1).momentum(0.0),
    ];
    let adjusted = plain.clone().map(|optimizer| match optimizer.name() {
        "replace" => optimizer.rescale(0.7).clip(0.2),
        _ => optimizer.rescale(0.7).clip(0.2).weight_decay(0.03),
    });
    let sets = instruction_sets("optimizers");
    for optimizer in plain.iter().chain(&adjusted) {
        optimizer.validate().unwrap();
        for dim in lengths() {
            let train = |isa| {
                let rule = kernels::build(optimizer.builtin().unwrap(), optimizer, isa);
                let mut rng = fastrand::Rng::with_seed(dim as u64);
                let mut row = values(&mut rng, dim + rule.state_len(dim));
                let (weights, state) = row.split_at_mut(dim);
                rule.init_state(state);
                for count in 1..=4 {
                    rule.update(
                        &rule.begin(count, 0.9),
                        weights,
                        state,
                        &values(&mut rng, dim),
                    );
                }
                assert!(row.iter().all(|value| value.is_finite()), "{optimizer}");
                bits(&row)
            };
            let scalar = train(sets[0]);
            for &isa in &sets[1..] {
                assert_eq!(train(isa), scalar, "{optimizer}, dim {dim}, {isa:?}");
            }
        }
    }
}

#[test]
fn slice_arithmetic_equals_plain_loops_at_every_width() {
    let mut rng = fastrand::Rng::with_seed(1);
    for isa in instruction_sets("slice arithmetic") {
        for len in lengths().chain([0]) {
            let (dst, src) = (values(&mut rng, len), values(&mut rng, len));
            let check = |name, kernel: &dyn Fn(&mut [f32]), plain: fn(f32, f32) -> f32| {
                let mut got = dst.clone();
                kernel(&mut got);
                let want: Vec<_> = dst.iter().zip(&src).map(|(&d, &s)| plain(d, s)).collect();
                assert_eq!(bits(&got), bits(&want), "{name}, length {len}, {isa:?}");
            };
            let src = &src[..];
            check("add", &|d| isa.run(vector::Add, d, src, ()), |d, s| d + s);
            check(
                "add_scaled",
                &|d| isa.run(vector::AddScaled(0.3), d, src, ()),
                |d, s| d + s * 0.3,
            );
            check(
                "scaled",
                &|d| isa.run(vector::Scaled(0.3), d, src, ()),
                |_, s| s * 0.3,
            );
            check("max", &|d| isa.run(vector::Max, d, src, ()), |d, s| {
                if s > d { s } else { d }
            });
            check(
                "divide",
                &|d| isa.run(vector::Divide(3.0), d, (), ()),
                |d, _| d / 3.0,
            );
        }
    }
}

#[test]
fn rows_sum_to_the_bits_of_a_copy_and_additions_at_every_width() {
    let mut rng = fastrand::Rng::with_seed(2);
    let places = [0, 1, 0, 2, 3, 0, 3, 4];
    for isa in instruction_sets("summing rows") {
        for dim in lengths() {
            let (rows, mut want) = (values(&mut rng, places.len() * dim), Vec::<f32>::new());
            for (row, place) in rows.chunks(dim).zip(places) {
                match want.chunks_mut(dim).nth(place as usize) {
                    Some(sum) => sum.iter_mut().zip(row).for_each(|(sum, term)| *sum += term),
                    None => want.extend_from_slice(row),
                }
            }
            let mut got = vec![f32::NAN; want.len()];
            isa.run(vector::SumRows(dim), &mut got[..], &rows[..], &places[..]);
            assert_eq!(bits(&got), bits(&want), "dimension {dim}, {isa:?}");
        }
    }
}

#[test]
fn one_non_finite_value_is_found_in_any_place_at_every_width() {
    for isa in instruction_sets("the finiteness check") {
        for len in 0..70 {
            let finite = [f32::MAX, f32::MIN, -0.0, 1e-42].repeat(len)[..len].to_vec();
            assert!(isa.run(vector::AllWithin(f32::MAX), &finite[..], (), ()));
            for place in 0..len {
                for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                    let mut values = finite.clone();
                    values[place] = bad;
                    assert!(
                        !isa.run(vector::AllWithin(f32::MAX), &values[..], (), ()),
                        "{place} of {len}"
                    );
                }
            }
        }
    }
}

#[test]
#[should_panic(expected = "slices differ in length")]
fn slices_of_unequal_length_are_refused() {
    vector::add(&mut [0.0; 9], &[0.0; 8]);
}

#[test]
fn a_batch_is_stepped_as_its_rows_would_be_one_by_one() {
    const KEYS: u64 = 600;
    let (pool, mut rng) = (Pool::new(1 << 30).unwrap(), fastrand::Rng::with_seed(5));
    let optimizers = [
        Optimizer::sgd(0.1),
        Optimizer::adagrad(0.1),
        Optimizer::row_wise_adagrad(0.1),
        Optimizer::lazy_adam(0.1),
        Optimizer::adagrad(0.1).clip(0.3),
    ];
    let shapes = [8, 16, 32, 64, 5]
        .into_iter()
        .flat_map(|dim| [(dim, None), (dim, Some(KEYS))])
        .flat_map(|(dim, rows)| {
            [Dtype::Float32, Dtype::BFloat16, Dtype::Float16].map(|it| (dim, rows, it))
        })
        .filter(|&(dim, _, dtype)| dtype == Dtype::Float32 || ![8, 16].contains(&dim));
    for isa in instruction_sets("a batch's step") {
        for (optimizer, (dim, array_rows, dtype)) in optimizers
            .iter()
            .flat_map(|it| shapes.clone().map(move |shape| (it, shape)))
        {
            let rule = kernels::build(optimizer.builtin().unwrap(), optimizer, isa);
            let state_len = rule.state_len(dim);
            let rows = Rows::new(
                &pool,
                Layout {
                    array_rows,
                    dtype,
                    ..Layout::sparse(dim, state_len)
                },
                1,
            )
            .unwrap();
            let mut expected =
                vec![(vec![0.0; dim + state_len], Counters::default()); KEYS as usize];
            for stamp in 1..=3 {
                // Some keys are new, some share a bucket, and some come twice.
                let keys = Vec::from_iter((0..400).map(|_| rng.u64(..KEYS)));
                let positions = Vec::from_iter((0..keys.len() as u32).rev());
                let mut grads = values(&mut rng, keys.len() * dim);
                grads[dim + 1] = f32::INFINITY;
                let gradients = Gradients {
                    values: &grads,
                    positions: (stamp == 2).then_some(&positions[..]),
                };
                let (step, mut reservation) =
                    (rule.begin(stamp.into(), 1.0), Reservation::default());
                let mut create = |_, row: RowMut<'_>| {
                    [row.weights, row.state]
                        .into_iter()
                        .for_each(|it| it.fill(0.0))
                };
                rows.reserve(&keys, &mut reservation).unwrap();
                rule.update_rows(
                    &step,
                    rows.steps(
                        (&keys, &keys),
                        &mut reservation,
                        gradients,
                        Stamp {
                            step: stamp,
                            written_us: 0,
                        },
                        &mut create,
                    ),
                );
                for (i, &key) in keys.iter().enumerate() {
                    let (floats, counters) = &mut expected[key as usize];
                    let (weights, state) = floats.split_at_mut(dim);
                    rule.update(&step, weights, state, gradients.row(i, dim));
                    *counters = Counters {
                        last_step: stamp,
                        pushes: counters.pushes + 1,
                        written_us: 0,
                    };
                    let words = &mut vec![0.0; dtype.words(dim)];
                    dtype.encode(
                        weights,
                        words,
                        Rounding::stochastic(key, counters.pushes.into()),
                    );
                    dtype.decode(dim, words, None, weights);
                }
            }
            let mut pushes = 0;
            rows.for_each_mut(0, |key, row| {
                let ((floats, counters), got) =
                    (&expected[key as usize], [&*row.weights, row.state].concat());
                assert!(
                    bits(&got) == bits(floats) && vector::all_finite(&got),
                    "{optimizer:?}, {dim}, {dtype}, {isa:?}"
                );
                assert_eq!(row.counters, counters);
                pushes += counters.pushes;
                Rounding::NEAREST
            });
            assert_eq!(pushes, 1200);
        }
    }
}

#[test]
fn a_copy_finds_any_value_beyond_its_limit() {
    for isa in instruction_sets("a checked copy") {
        for len in lengths() {
            for bad in [0.5, 2.0, -2.0, f32::NAN, f32::INFINITY] {
                for at in [0, len / 2, len - 1] {
                    let (mut from, mut to) = (vec![-1.0; len], vec![9.0; len]);
                    from[at] = bad;
                    assert_eq!(
                        isa.run(vector::AllWithin(1.0), &mut to[..], &from[..], ()),
                        bad == 0.5
                    );
                    assert_eq!(bits(&to), bits(&from));
                }
            }
        }
    }
}
