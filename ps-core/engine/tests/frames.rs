//! Arbitrary and mutated frames, given to the decoder and to the engine behind it. This is a binary
//! of its own because it counts the whole process's heap.
#![cfg(not(loom))]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use sparsewire_engine::fuzz::{self, Step};

/// Far above what frames of a few hundred bytes need, and far below a count taken on trust.
const MAX_HEAP_BYTES: usize = 32 << 20;

struct Counting;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK_BYTES.fetch_max(
            HEAP_BYTES.fetch_add(layout.size(), Relaxed) + layout.size(),
            Relaxed,
        );
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `alloc` got it from the system, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[derive(Clone, Debug)]
enum Mutation {
    Byte(Index, u8),
    /// Overwrites a count, a key or a value.
    Word(Index, u32),
    /// Replaces a number in a JSON body.
    Number(Index, &'static str),
    Resize(Index),
    Actor(u8),
    Repeat(Index),
    Skip,
}

fn mutation() -> impl Strategy<Value = Mutation> {
    const WORDS: &[u32] = &[
        0,
        1,
        2,
        3,
        64,
        128,
        1 << 16,
        1 << 26,
        0x7f7f_ffff,
        0x7fc0_0000,
        u32::MAX,
    ];
    const NUMBERS: &[&str] = &[
        "0",
        "1",
        "-1",
        "1e-320",
        "1e308",
        "65536",
        "2147483648",
        "4294967295",
        "17592186044416",
        "9223372036854775808",
        "18446744073709551615",
        "null",
    ];
    let at = any::<Index>;
    prop_oneof![
        1 => (at(), any::<u8>()).prop_map(|(at, byte)| Mutation::Byte(at, byte)),
        2 => (at(), select(WORDS)).prop_map(|(at, word)| Mutation::Word(at, word)),
        4 => (at(), select(NUMBERS)).prop_map(|(at, text)| Mutation::Number(at, text)),
        1 => at().prop_map(Mutation::Resize),
        1 => any::<u8>().prop_map(Mutation::Actor),
        2 => at().prop_map(Mutation::Repeat),
        1 => Just(Mutation::Skip),
    ]
}

fn mutate(steps: &mut Vec<Step>, step: Index, mutation: Mutation) {
    let step = step.index(steps.len());
    let frame = &mut steps[step].1;
    let len = frame.len();
    match mutation {
        Mutation::Byte(at, byte) if len > 0 => frame[at.index(len)] = byte,
        Mutation::Word(at, word) if len >= 4 => {
            frame[at.index(len / 4) * 4..][..4].copy_from_slice(&word.to_le_bytes());
        }
        Mutation::Number(at, text) => {
            let is_part = |i: &usize| matches!(frame[*i], b'0'..=b'9' | b'.');
            let starts: Vec<_> = (17..len)
                .filter(|i| is_part(i) && !is_part(&(i - 1)))
                .collect();
            if !starts.is_empty() {
                let start = *at.get(&starts);
                let end = start + (start..len).take_while(is_part).count();
                frame.splice(start..end, text.bytes());
            }
        }
        Mutation::Resize(to) => frame.resize(to.index(len + 24), 0),
        Mutation::Actor(how) => steps[step].0 = how,
        Mutation::Repeat(at) => steps.insert(at.index(steps.len()), steps[step].clone()),
        Mutation::Skip => drop(steps.remove(step)),
        _ => {}
    }
}

/// Runs the script, which panics on a panic in the engine or a malformed reply.
fn play(steps: &[Step]) -> fuzz::Tally {
    steps.iter().for_each(|(_, frame)| _ = fuzz::frame(frame));
    let tally = fuzz::engine(&fuzz::script(steps));
    let peak_bytes = PEAK_BYTES.swap(0, Relaxed);
    assert!(
        peak_bytes < MAX_HEAP_BYTES,
        "the heap reached {peak_bytes} bytes"
    );
    tally
}

#[test]
fn the_samples_are_well_formed_and_reach_the_tables() {
    for sample in fuzz::samples() {
        assert!(
            sample
                .iter()
                .all(|(_, frame)| frame.is_empty() || fuzz::frame(frame))
        );
        let tally = play(&sample);
        // Some requests do not suit the kind of table.
        assert!(tally.done >= 25 && tally.failed <= 5, "{tally:?}");
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn mutated_sessions_cause_no_panic_and_take_bounded_memory(
        mut steps in select(fuzz::samples()),
        mutations in vec((any::<Index>(), mutation()), 1..20),
    ) {
        mutations.into_iter().for_each(|(step, mutation)| mutate(&mut steps, step, mutation));
        play(&steps);
    }

    #[test]
    fn every_arbitrary_frame_is_answered(
        frames in vec((0..7u8, 0..3u8, vec(prop_oneof![Just(0), 0..4u8, any::<u8>()], 12..120)), 1..40),
    ) {
        let step = |(op, sections, rest): (u8, u8, Vec<u8>)| (2, [vec![op, 0, sections, 0], rest].concat());
        let create = fuzz::samples()[0][0].clone();
        let steps: Vec<Step> = [create].into_iter().chain(frames.into_iter().map(step)).collect();
        let tally = play(&steps);
        prop_assert_eq!(tally.done + tally.failed, steps.len());
    }
}
