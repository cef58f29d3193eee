//! What the recorded figures do not reach: other options, edge cases and custom rules.

use std::sync::Arc;

use sparsewire_store::optim::{InvalidSetting, Optimizer, Registry, Step, UpdateRule};

/// A row of `dim` ones, and its state, after pushes of (multiplier, the gradient of each column).
fn train(optimizer: &Optimizer, dim: usize, pushes: &[(f64, f32)]) -> (Vec<f32>, Vec<f32>) {
    let rule = Registry::default().rule(optimizer).unwrap();
    let (mut row, mut state) = (vec![1.0; dim], vec![0.0; rule.state_len(dim)]);
    rule.init_state(&mut state);
    for (count, &(multiplier, grad)) in (1..).zip(pushes) {
        rule.update(
            &rule.begin(count, multiplier),
            &mut row,
            &mut state,
            &vec![grad; dim],
        );
    }
    (row, state)
}

#[track_caller]
fn assert_ends_at(optimizer: Optimizer, pushes: &[(f64, f32)], want: f64) {
    for got in train(&optimizer, 13, pushes).0 {
        assert!(
            (f64::from(got) - want).abs() < 1e-5,
            "{optimizer}: {got}, not {want}"
        );
    }
}

fn learners() -> impl Iterator<Item = Optimizer> {
    let names = "sgd adagrad row_wise_adagrad adam lazy_adam adamw ftrl rmsprop adadelta signum";
    names
        .split(' ')
        .map(|name| Optimizer::custom(name).with_lr(0.1))
}

#[test]
fn row_wise_adagrad_divides_by_the_root_of_the_mean_squares() {
    let optimizer = Optimizer::row_wise_adagrad(0.1)
        .initial_accumulator(2.0)
        .rescale(0.5);
    let rule = Registry::default().rule(&optimizer).unwrap();
    for dim in [1, 7, 16, 37, 16384] {
        assert_eq!(rule.state_len(dim), 1);
        let grad: Vec<f32> = (0..dim).map(|column| (column % 23) as f32 - 9.0).collect();
        let (mut row, mut state) = (vec![0.0; dim], [0.0]);
        rule.init_state(&mut state);
        rule.update(&rule.begin(1, 1.0), &mut row, &mut state, &grad);
        let sum = 2.0 + grad.iter().map(|g| g * g / 4.0).sum::<f32>() / dim as f32;
        assert_eq!(state, [sum]);
        for (got, g) in row.iter().zip(grad) {
            assert!((got + 0.05 * g / sum.sqrt()).abs() < 1e-6);
        }
    }
    assert!(optimizer.is_row_wise() && !Optimizer::adagrad(0.1).is_row_wise());
}

#[test]
fn the_frameworks_variants_differ_as_their_formulas_do() {
    let slowing = [(1.0, 1.0), (0.5, 1.0)];
    let momentum = Optimizer::sgd(0.1).momentum(0.9);
    assert_ends_at(momentum.clone(), &slowing, 1.0 - 0.1 - 0.05 * 1.9);
    assert_ends_at(
        momentum.lr_in_momentum(true),
        &slowing,
        1.0 - 0.1 - (0.09 + 0.05),
    );

    let once = [(1.0, 1.0)];
    let adam = Optimizer::adam(0.1).beta2(0.75).eps(1.0);
    assert_ends_at(adam.clone(), &once, 1.0 - 0.1 / 2.0);
    assert_ends_at(adam.correct_eps(false), &once, 1.0 - 0.1 / 3.0);

    let adagrad = Optimizer::adagrad(0.1).eps(3.0);
    assert_ends_at(adagrad.clone(), &once, 1.0 - 0.1 / 4.0);
    assert_ends_at(adagrad.eps_in_sqrt(true), &once, 1.0 - 0.1 / 2.0);

    let clipped = Optimizer::sgd(0.1).clip(0.5).weight_decay(2.0);
    assert_ends_at(clipped.clone(), &once, 0.75);
    assert_ends_at(clipped.clip_after_decay(true), &once, 0.95);
}

#[test]
fn options_without_recorded_figures_follow_their_formulas() {
    let twice = [(1.0, 2.0); 2];
    let rms = Optimizer::rmsprop(0.1).alpha(0.5);
    let centred = 1.0 - 0.1 * (2.0 + 2.0 / 0.75f64.sqrt());
    assert_ends_at(rms.clone().centered(true), &twice, centred);
    let coasting = 1.0 - 0.1 * (1.5 * 2f64.sqrt() + 2.0 / 3f64.sqrt());
    assert_ends_at(rms.momentum(0.5), &twice, coasting);

    assert_ends_at(
        Optimizer::signum(0.1).momentum(0.0),
        &[(1.0, 5.0), (1.0, 0.0)],
        0.9,
    );
    assert_ends_at(Optimizer::replace(), &[(1.0, 5.0), (0.5, -3.0)], -3.0);

    // n = 4, z = 2 - 4 / 0.1, and the denominator is (4 + 1) / 0.1.
    let ftrl = Optimizer::ftrl(0.1)
        .lr_power(-1.0)
        .beta(1.0)
        .initial_accumulator(0.0);
    assert_ends_at(ftrl, &[(1.0, 2.0)], 38.0 / 50.0);
}

#[test]
fn the_multiplier_scales_the_rate_and_zero_moves_nothing() {
    for optimizer in learners() {
        let halved = train(&optimizer.clone().with_lr(0.05), 9, &[(1.0, 0.3); 3]);
        assert_eq!(
            train(&optimizer, 9, &[(0.5, 0.3); 3]),
            halved,
            "{optimizer}"
        );
        assert_eq!(
            train(&optimizer, 9, &[(0.0, 0.3)]).0,
            [1.0; 9],
            "{optimizer}"
        );
    }
}

#[test]
fn steady_and_zero_gradients_leave_no_nan_and_no_subnormal() {
    let others = [
        Optimizer::sgd(0.1).momentum(0.9),
        Optimizer::rmsprop(1e-6).alpha(0.9).centered(true),
        Optimizer::ftrl(0.1).initial_accumulator(0.0),
    ];
    let pushes = [
        vec![(1.0, 0.0)],
        vec![(1.0, 0.7); 400],
        vec![(1.0, 0.0); 2000],
    ]
    .concat();
    for optimizer in learners().chain(others) {
        let (row, state) = train(&optimizer, 9, &pushes);
        assert!(
            row.iter().chain(&state).all(|x| *x == 0.0 || x.is_normal()),
            "{optimizer}"
        );
    }
}

#[test]
fn untouched_rows_step_exactly_when_that_changes_them_unless_lazy() {
    let registry = Registry::default();
    for plain in learners().filter(|optimizer| !["ftrl", "lazy_adam"].contains(&optimizer.name())) {
        for optimizer in [plain.clone().weight_decay(0.1), plain] {
            let idle = train(&optimizer, 3, &[(1.0, 0.3), (1.0, 0.0)]);
            let changes = idle != train(&optimizer, 3, &[(1.0, 0.3)]);
            let steps = |optimizer| registry.rule(optimizer).unwrap().steps_untouched_rows();
            assert_eq!(steps(&optimizer), changes, "{optimizer}");
            assert!(!steps(&optimizer.clone().lazy(true)), "{optimizer}");
        }
    }
}

#[test]
fn state_is_kept_across_hyper_parameters_but_not_across_meanings() {
    let families = [
        vec![
            Optimizer::sgd(0.1),
            Optimizer::sgd(0.2).lr_in_momentum(true),
            Optimizer::replace(),
        ],
        vec![
            Optimizer::sgd(0.1).momentum(0.9),
            Optimizer::sgd(1.0).momentum(0.5).nesterov(true),
        ],
        vec![Optimizer::sgd(0.1).momentum(0.9).lr_in_momentum(true)],
        vec![
            Optimizer::adam(0.1),
            Optimizer::lazy_adam(0.2),
            Optimizer::adamw(0.3).beta1(0.5),
        ],
        vec![
            Optimizer::adagrad(0.1),
            Optimizer::adagrad(0.2).weight_decay(0.1),
        ],
        vec![Optimizer::row_wise_adagrad(0.1)],
        vec![Optimizer::rmsprop(0.1)],
        vec![Optimizer::rmsprop(0.1).centered(true)],
        vec![Optimizer::rmsprop(0.1).momentum(0.5)],
        vec![Optimizer::signum(0.1)],
        vec![
            Optimizer::custom("a"),
            Optimizer::custom("a").param("x", 1.0),
        ],
        vec![Optimizer::custom("b")],
    ];
    let all = || {
        (0..)
            .zip(&families)
            .flat_map(|(i, family)| family.iter().map(move |o| (i, o)))
    };
    for (i, new) in all() {
        for (j, old) in all() {
            assert_eq!(new.keeps_state_of(old), i == j, "{old} to {new}");
        }
    }
}

struct AddByCount;

impl UpdateRule for AddByCount {
    fn state_len(&self, _dim: usize) -> usize {
        0
    }

    fn counts_steps(&self) -> bool {
        true
    }

    fn update(&self, step: &Step, weights: &mut [f32], _state: &mut [f32], grad: &[f32]) {
        weights
            .iter_mut()
            .zip(grad)
            .for_each(|(w, g)| *w += g * step.count() as f32);
    }
}

#[test]
fn a_custom_rule_gets_the_common_settings_and_may_refuse_its_own() {
    let mut registry = Registry::default();
    registry.register_rule("add", |optimizer| match optimizer.get("bad") {
        Some(_) => Err(InvalidSetting::new("no bad here")),
        None => Ok(Arc::new(AddByCount)),
    });
    let add = Optimizer::custom("add");
    let rule = registry
        .rule(&add.clone().rescale(0.5).clip(2.0).weight_decay(0.25))
        .unwrap();
    let mut row = [4.0, 4.0];
    rule.update(&rule.begin(3, 1.0), &mut row, &mut [], &[2.0, 100.0]);
    assert_eq!(row, [10.0, 13.0]);
    assert!(rule.counts_steps() && rule.steps_untouched_rows());

    let error = |optimizer| registry.rule(&optimizer).err().unwrap().to_string();
    assert_eq!(error(add.param("bad", true)), "no bad here");
    let unknown = error(Optimizer::custom("lamb"));
    assert!(unknown.contains("`lamb`; known: sgd, adagrad") && unknown.ends_with(", add"));
}

#[test]
fn no_finite_gradient_leaves_a_weight_or_its_state_non_finite() {
    struct Squaring;
    impl UpdateRule for Squaring {
        fn state_len(&self, dim: usize) -> usize {
            dim
        }

        fn update(&self, _: &Step, weights: &mut [f32], state: &mut [f32], grad: &[f32]) {
            for ((weight, sum), g) in weights.iter_mut().zip(state).zip(grad) {
                *sum += g * g;
                *weight -= g;
            }
        }
    }
    let mut registry = Registry::default();
    registry.register_rule("squaring", |_| Ok(Arc::new(Squaring)));
    let more = [
        Optimizer::custom("squaring"),
        Optimizer::sgd(0.1).momentum(0.99).nesterov(true),
        Optimizer::rmsprop(0.1).centered(true).momentum(0.9),
        Optimizer::ftrl(0.1).lr_power(-2.0),
    ];
    let mut rng = fastrand::Rng::with_seed(5);
    for plain in learners().chain(more) {
        let extreme = plain.clone().with_lr(1e30).rescale(1e10).weight_decay(1e5);
        for optimizer in [plain, extreme] {
            let rule = registry.rule(&optimizer).unwrap();
            let (mut row, mut state) = (vec![1.0; 37], vec![0.0; rule.state_len(37)]);
            rule.init_state(&mut state);
            for count in 1..200 {
                let size = *rng.choice(&[1e-30, 1.0, 9e18, 1e20, f32::MAX]).unwrap();
                let grad = Vec::from_iter((0..37).map(|_| size * (rng.f32() * 1.2 - 0.2)));
                rule.update(&rule.begin(count, 1.0), &mut row, &mut state, &grad);
                assert!(
                    row.iter().chain(&state).all(|it| it.is_finite()),
                    "{optimizer}"
                );
            }
            assert_ne!(row, [1.0; 37], "{optimizer}");
        }
    }
}
