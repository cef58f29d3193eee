//! The checkpoint reader.
#![no_main]

use sparsewire_checkpoint::fuzz;

/// A small checkpoint: its manifest without the checksum, a zero byte and its parts.
fn sample() -> Vec<u8> {
    let bytes = include_bytes!("../checkpoint.seed");
    assert!(fuzz(bytes).expect("the sample is valid") > 0);
    bytes.to_vec()
}

libfuzzer_sys::fuzz_target!(
    init: sparsewire_fuzz::seed("checkpoint", [sample()]),
    |bytes: &[u8]| { _ = fuzz(bytes); }
);
