//! Seeded property tests of what reads a peer's bytes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sparsewire_transport::fuzz;

use crate::raw;

fn frame() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        (0..3u16, any::<bool>())
            .prop_map(|(version, token)| raw::frame(raw::HELLO, &raw::hello(version, token))),
        vec(any::<u8>(), 32).prop_map(|proof| raw::frame(raw::PROOF, &proof)),
        (
            prop::sample::select(&[3, 4, 5, 7][..]),
            vec(any::<u8>(), 0..200)
        )
            .prop_map(|(kind, body)| raw::frame(kind, &body)),
        Just(raw::frame(raw::READY, &[])),
        any::<u64>().prop_map(|records| raw::frame(8, &records.to_le_bytes())),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn well_formed_frames_decode_and_never_authenticate(frames in vec(frame(), 0..6)) {
        prop_assert_eq!(fuzz::handshake(&frames.concat()), frames.len());
    }

    #[test]
    fn damaged_frames_cause_no_panic(frames in vec(frame(), 1..4), damage in vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut bytes = frames.concat();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        prop_assert!(fuzz::handshake(&bytes) <= bytes.len() / 8);
    }

    #[test]
    fn a_scribbled_ring_yields_nothing_outside_itself(bytes in vec(any::<u8>(), 0..2000)) {
        prop_assert!(fuzz::ring(&bytes) <= bytes.len() / 8);
    }

    #[test]
    fn an_untouched_ring_yields_every_record(mut words in vec(any::<[u8; 8]>(), 0..300)) {
        words.iter_mut().for_each(|word| word[0] = 4);
        prop_assert_eq!(fuzz::ring(words.as_flattened()), words.len());
    }
}
