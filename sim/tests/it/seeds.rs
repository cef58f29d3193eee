//! The fixed set of seeds. `scripts/simulate` runs more.

use std::ops::Range;

use sparsewire_sim::scenarios::{self, Servers};

const SEEDS: u64 = 10_000;
const REPLICATED_SEEDS: u64 = 2_000;

fn run(seeds: Range<u64>, servers: Servers) {
    let mut faults = 0;
    for seed in seeds.clone() {
        let outcome = scenarios::run(seed, servers, false);
        assert!(outcome.failure.is_none(), "seed {seed}: {outcome:#?}");
        faults += outcome.faults;
    }
    assert!(
        faults > 2 * seeds.count(),
        "only {faults} things went wrong"
    );
}

// Two tests share the seeds, and so two cores.

#[test]
fn the_first_half_of_the_seeds_pass() {
    run(0..SEEDS / 2, Servers::Listed);
}

#[test]
fn the_second_half_of_the_seeds_pass() {
    run(SEEDS / 2..SEEDS, Servers::Listed);
}

#[test]
fn the_first_half_of_the_replicated_seeds_pass() {
    run(0..REPLICATED_SEEDS / 2, Servers::Replicated);
}

#[test]
fn the_second_half_of_the_replicated_seeds_pass() {
    run(REPLICATED_SEEDS / 2..REPLICATED_SEEDS, Servers::Replicated);
}

/// A dropped copy replays a load whose checkpoint is gone, and a save loses its first shard's primary.
#[test]
fn replicated_seeds_with_rare_races_pass() {
    for seed in [3_992, 42_682, 43_257, 72_792, 92_682, 53_916, 85_021] {
        let outcome = scenarios::run(seed, Servers::Replicated, false);
        assert!(outcome.failure.is_none(), "seed {seed}: {outcome:#?}");
    }
}

#[test]
fn a_seed_repeats_exactly() {
    for (servers, count) in [(Servers::Listed, 200), (Servers::Replicated, 40)] {
        let digest = move |seed| scenarios::run(seed, servers, false).digest;
        let digests = Vec::from_iter((0..count).map(digest));
        // Another thread has other spare buffers, and other keys for its hash tables.
        let again = std::thread::spawn(move || Vec::from_iter((0..count).rev().map(digest)));
        assert!(again.join().unwrap().iter().rev().eq(&digests));
        assert_eq!(
            std::collections::BTreeSet::from_iter(digests).len() as u64,
            count
        );
    }
}
