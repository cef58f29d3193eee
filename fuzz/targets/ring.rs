//! A shared-memory ring whose peer scribbles on it.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    sparsewire_transport::fuzz::ring(bytes);
});
