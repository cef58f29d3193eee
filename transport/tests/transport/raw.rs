//! A client written from the byte layouts in `docs/transport.md`, sharing no code with the crate.

use std::io::{Read, Write};
use std::net::TcpStream;

use hmac::{Hmac, Mac};

use crate::{PATIENCE, bind, config};

pub const HELLO: u16 = 1;
pub const PROOF: u16 = 2;
pub const REFUSE: u16 = 3;
pub const TRY: u16 = 4;
pub const READY: u16 = 6;
pub const OVERLOADED: u16 = 9;

pub fn frame(kind: u16, body: &[u8]) -> Vec<u8> {
    [
        b"SPWR",
        &kind.to_le_bytes()[..],
        &(body.len() as u16).to_le_bytes(),
        body,
    ]
    .concat()
}

pub fn hello(version: u16, has_token: bool) -> Vec<u8> {
    let (flags, ring, limit) = (u16::from(has_token), 1u32 << 16, 1u64 << 20);
    [
        &version.to_le_bytes()[..],
        &flags.to_le_bytes(),
        &ring.to_le_bytes(),
        &limit.to_le_bytes(),
        &[7; 32],
    ]
    .concat()
}

pub fn record(tag: u8, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(payload.len() as u32).to_le_bytes()[..],
        &[tag, 0, 0, 0],
        payload,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

pub struct Raw(pub TcpStream);

impl Raw {
    pub fn connect(addr: &str) -> Self {
        let stream = TcpStream::connect(addr).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    /// Goes through the whole handshake, for TCP.
    pub fn establish(addr: &str, token: &str) -> Self {
        let (mut raw, own) = (Self::connect(addr), hello(1, !token.is_empty()));
        raw.send(&frame(HELLO, &own));
        let other = raw.expect(HELLO);
        let proof = |label: &str| {
            let mac = Hmac::<sha2::Sha256>::new_from_slice(token.as_bytes()).unwrap();
            mac.chain_update([label.as_bytes(), &own, &other].concat())
                .finalize()
                .into_bytes()
                .to_vec()
        };
        raw.send(&frame(PROOF, &proof("sparsewire client")));
        assert_eq!(raw.expect(PROOF), proof("sparsewire server"));
        raw.send(&[frame(TRY, b"tcp"), frame(READY, &[])].concat());
        raw.expect(READY);
        raw
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn expect(&mut self, kind: u16) -> Vec<u8> {
        let header = self.read(8);
        assert_eq!(header[..6], frame(kind, &[])[..6]);
        self.read(usize::from(u16::from_le_bytes([header[6], header[7]])))
    }

    pub fn refusal(&mut self) -> String {
        String::from_utf8(self.expect(REFUSE)).unwrap()
    }

    /// Waits for the server to hang up, having sent nothing more.
    pub fn expect_end(&mut self) {
        match self.0.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }
}

#[test]
fn the_documented_bytes_are_enough_to_write_a_client() {
    let listener = bind(&config("shm,tcp").token("sesame"));
    let mut raw = Raw::establish(listener.local_addr(), "sesame");
    let mut server = listener.accept(PATIENCE).unwrap();
    assert_eq!(
        (server.max_message_bytes(), server.max_in_place_bytes()),
        (1 << 20, 1 << 14)
    );

    let records = [
        record(0, b"one"),
        record(1, b"t"),
        record(2, b"w"),
        record(3, b"o"),
    ]
    .concat();
    records.iter().for_each(|&byte| raw.send(&[byte]));
    assert_eq!(&*server.recv().unwrap(), b"one");
    assert_eq!(&*server.recv().unwrap(), b"two");

    server.send(b"three").unwrap();
    server.send(&[9; (1 << 14) + 1]).unwrap();
    server.close().unwrap();
    let expected = [
        record(0, b"three"),
        record(1, &[9; 1 << 14]),
        record(3, &[9]),
        record(4, &[]),
    ]
    .concat();
    assert_eq!(raw.read(expected.len()), expected);
    raw.expect_end();
}
