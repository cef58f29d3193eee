//! The engine behind the frame decoder, with several clients.
#![no_main]

use sparsewire_engine::fuzz::{engine, samples, script};

libfuzzer_sys::fuzz_target!(
    init: sparsewire_fuzz::seed("engine", samples().iter().map(|steps| script(steps))),
    |bytes: &[u8]| { engine(bytes); }
);
