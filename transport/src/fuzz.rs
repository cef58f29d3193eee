//! Entry points for property tests and fuzzers. Each takes any bytes, and panics only on a bug.

use std::cell::Cell;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::backend::{Groups, Role, TAG_LIMIT};
use crate::handshake::{self, Control, Frame};
use crate::shm::ring::{self, CONTROL_BYTES, Layout, Reader, Words, Writer};
use crate::sys::{self, Fd};
use crate::{Config, ErrorKind};

/// Decodes `bytes` as control frames, then plays them to each side of a real handshake. Returns how
/// many frames were well formed.
pub fn handshake(bytes: &[u8]) -> usize {
    let (mut rest, mut frames) = (bytes, 0);
    while let Ok(Some((frame, len))) = Frame::decode(rest) {
        let encoded = frame.encode();
        let again = Frame::decode(&encoded).expect("an encoded frame decodes");
        assert_eq!(again.map(|(_, len)| len), Some(encoded.len()));
        assert!(matches!(Frame::decode(&rest[..len - 1]), Ok(None)));
        (rest, frames) = (&rest[len..], frames + 1);
    }
    let config = Config::default();
    for role in [Role::Client, Role::Server] {
        let (mut theirs, ours) = UnixStream::pair().expect("a socket pair opens");
        theirs
            .write_all(&bytes[..bytes.len().min(32 << 10)])
            .expect("the socket has room");
        theirs
            .shutdown(std::net::Shutdown::Write)
            .expect("the socket is open");
        let deadline = sys::deadline_after(config.get_timeout());
        let mut control = Control::new(Arc::new(Fd::new(ours.into())), "a fuzzer".into(), deadline);
        let channel = handshake::authenticate(&mut control, &config, role)
            .and_then(|proven| proven.choose(&Groups::default()));
        // Bytes fixed in advance cannot answer a fresh challenge.
        let kind = channel.expect_err("a recorded proof was accepted").kind();
        assert!(matches!(
            kind,
            ErrorKind::Protocol | ErrorKind::Refused | ErrorKind::PeerDied
        ));
    }
    frames
}

pub(crate) const RING: Layout = Layout {
    control: 0,
    data: CONTROL_BYTES,
    capacity: 1024,
};

/// A ring's memory for one thread.
pub(crate) struct Plain(Vec<Cell<u64>>);

impl Plain {
    pub fn new() -> Self {
        Self(vec![Cell::new(0); (RING.data + RING.capacity as usize) / 8])
    }
}

impl Words for Plain {
    fn load(&self, offset: usize, _: Ordering) -> u64 {
        self.0[offset / 8].get()
    }

    fn store(&self, offset: usize, value: u64, _: Ordering) {
        self.0[offset / 8].set(value);
    }

    fn take(&self, offset: usize) -> u64 {
        self.0[offset / 8].take()
    }

    fn fence(&self) {}
}

/// Has a ring's reader and writer work while `bytes`, eight at a time, scribble on their memory.
/// Returns how many records the reader accepted.
pub fn ring(bytes: &[u8]) -> usize {
    let (memory, mut reader, mut writer) = (Plain::new(), Reader::new(RING), Writer::new(RING));
    let is_inside = |offset: usize, len: usize| {
        offset > RING.data
            && offset.is_multiple_of(8)
            && offset + len <= RING.data + RING.capacity as usize
    };
    let mut records = 0;
    for word in bytes.as_chunks::<8>().0 {
        let [action, line, tag, ..] = *word;
        let value = u64::from_le_bytes(*word);
        let len = (value >> 24) as usize & 0x0fff_ffff;
        let position = u64::from(line) * 64;
        let offset = RING.data + (position % RING.capacity) as usize;
        match action % 8 {
            0 => memory.store(offset, value, Ordering::Relaxed),
            1 => memory.store(
                offset,
                ring::header(position, len, tag % 16),
                Ordering::Relaxed,
            ),
            2 => memory.store(
                offset,
                ring::header(position, len % 300, tag % 9),
                Ordering::Relaxed,
            ),
            3 => memory.store(
                usize::from(line) % 64 * 8,
                value >> (tag % 64),
                Ordering::Relaxed,
            ),
            _ => {
                let len = len % (RING.max_record_bytes() + 1);
                if let Ok(Some(offset)) = writer.reserve(&memory, len) {
                    assert!(is_inside(offset, len));
                    writer.commit(&memory, len, tag % TAG_LIMIT);
                }
            }
        }
        while let Ok(Some(slot)) = reader.peek(&memory) {
            assert!(is_inside(slot.offset, slot.len) && slot.tag < TAG_LIMIT);
            reader.release(&memory);
            records += 1;
            assert!(records <= bytes.len() / 8, "a record was read twice");
        }
    }
    records
}
