//! The frame decoder.
#![no_main]

use sparsewire_engine::fuzz::{frame, samples};

libfuzzer_sys::fuzz_target!(
    init: sparsewire_fuzz::seed("frame", samples().concat().into_iter().map(|step| step.1)),
    |bytes: &[u8]| { frame(bytes); }
);
