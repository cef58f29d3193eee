//! Intervals, stairs, warm-up, cycles and custom schedules.

use std::sync::Arc;

use sparsewire_store::optim::{Registry, Schedule};

#[track_caller]
fn assert_passes_through(schedule: Schedule, points: &[(u64, f64)]) {
    let multiplier = Registry::default().schedule(&schedule).unwrap();
    for &(step, want) in points {
        let got = multiplier(step);
        assert!(
            (got - want).abs() < 1e-12,
            "{schedule} at {step}: {got}, not {want}"
        );
    }
}

#[test]
fn an_interval_stretches_decay_smoothly_or_in_stairs() {
    let e = std::f64::consts::E;
    for (schedule, halfway, whole) in [
        (Schedule::exponential(0.25), 0.5, 0.25),
        (Schedule::natural_exp(2.0), 1.0 / e, 1.0 / e / e),
        (Schedule::inverse_time(2.0), 0.5, 1.0 / 3.0),
    ] {
        let smooth = schedule.interval(10);
        assert_passes_through(
            smooth.clone(),
            &[(5, halfway), (10, whole), (u64::MAX, 0.0)],
        );
        assert_passes_through(
            smooth.staircase(true),
            &[(9, 1.0), (10, whole), (19, whole)],
        );
    }
}

#[test]
fn a_warm_up_rises_to_the_first_value_and_delays_the_rest() {
    let schedule = Schedule::piecewise(&[2], &[0.5, 0.1])
        .warmup(4)
        .warmup_from(0.1);
    assert_passes_through(
        schedule,
        &[(0, 0.1), (2, 0.3), (4, 0.5), (5, 0.5), (6, 0.1)],
    );
    assert_passes_through(
        Schedule::constant().warmup(4),
        &[(0, 0.0), (1, 0.25), (99, 1.0)],
    );
}

#[test]
fn decay_holds_its_end_value_unless_it_cycles() {
    let (cosine, line) = (
        Schedule::cosine(10, 0.2),
        Schedule::polynomial(10, 0.2, 1.0),
    );
    assert_passes_through(cosine.clone(), &[(10, 0.2), (15, 0.2), (u64::MAX, 0.2)]);
    assert_passes_through(cosine.cycle(true), &[(10, 0.2), (15, 0.6), (20, 1.0)]);
    assert_passes_through(
        line.cycle(true),
        &[(0, 1.0), (10, 0.2), (15, 0.4), (20, 0.2)],
    );
}

#[test]
fn a_custom_schedule_gets_its_parameters_and_a_warm_up_and_cannot_poison_rows() {
    let mut registry = Registry::default();
    registry.register_schedule("root", |schedule| {
        let top = schedule.number("top").unwrap();
        Ok(Arc::new(move |step| (top - step as f64).sqrt()))
    });
    let root = registry
        .schedule(&Schedule::custom("root").param("top", 4.0).warmup(2))
        .unwrap();
    assert_eq!([1, 2, 5, 7].map(&*root), [1.0, 2.0, 1.0, 0.0]);
    let unknown = registry
        .schedule(&Schedule::custom("saw"))
        .err()
        .unwrap()
        .to_string();
    assert!(unknown.contains("`saw`; known: constant") && unknown.ends_with(", root"));
}
