//! Both sides of the transport's handshake.
#![no_main]

use sparsewire_transport::fuzz::handshake;

/// A Hello, a Proof and a Try, as `docs/transport.md` gives them.
fn opening() -> Vec<u8> {
    let hello = [&b"SPWR\x01\0\x30\0\x01\0\0\0\0\0\x10\0"[..], &[1; 40]].concat();
    let bytes = [
        &hello[..],
        b"SPWR\x02\0\x20\0",
        &[0; 32],
        b"SPWR\x04\0\x03\0tcp",
    ]
    .concat();
    assert_eq!(handshake(&bytes), 3);
    bytes
}

libfuzzer_sys::fuzz_target!(
    init: sparsewire_fuzz::seed("handshake", [opening()]),
    |bytes: &[u8]| { handshake(bytes); }
);
