//! The fixed set of seeds. `scripts/simulate` runs more.

use sparsewire_sim::scenarios;

const SEEDS: u64 = 10_000;

/// Two tests share the seeds, and so two cores.
fn run_half(first: u64) {
    let mut faults = 0;
    for seed in first..first + SEEDS / 2 {
        let outcome = scenarios::run(seed, false);
        assert!(outcome.failure.is_none(), "seed {seed}: {outcome:#?}");
        faults += outcome.faults as u64;
    }
    assert!(faults > SEEDS, "only {faults} things went wrong");
}

#[test]
fn the_first_half_of_the_seeds_pass() {
    run_half(0);
}

#[test]
fn the_second_half_of_the_seeds_pass() {
    run_half(SEEDS / 2);
}

#[test]
fn a_seed_repeats_exactly() {
    let digests = Vec::from_iter((0..200).map(|seed| scenarios::run(seed, false).digest));
    // Another thread has other spare buffers, and other keys for its hash tables.
    let again = std::thread::spawn(|| {
        Vec::from_iter(
            (0..200)
                .rev()
                .map(|seed| scenarios::run(seed, false).digest),
        )
    });
    assert!(
        again
            .join()
            .unwrap()
            .into_iter()
            .rev()
            .eq(digests.iter().copied())
    );
    assert_eq!(std::collections::BTreeSet::from_iter(digests).len(), 200);
}
