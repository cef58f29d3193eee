//! The header that opens every frame, and the buffer that frames are built in.

use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, Result};

/// What a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Op {
    /// A JSON [`Control`](crate::Control).
    Control = 1,
    /// Read rows, or pool them.
    Pull = 2,
    /// Apply gradients.
    Push = 3,
    /// Overwrite rows.
    Assign = 4,
    /// Delete rows.
    Remove = 5,
    /// Write rows of an array into memory that the client has granted.
    PullInto = 6,
    /// Every server has staged a synchronous push. The body is the `u64` id of its request here, and
    /// for each table its id and the generation in which the first server staged it.
    Confirm = 7,
    /// From one server of a cluster to another.
    Replicate = 8,
    /// The request succeeded. The body depends on the request.
    Done = 0x81,
    /// The request failed. The body is a JSON [`Error`].
    Failed = 0x82,
    /// The request is parked and will be answered later. The body is a JSON
    /// [`Waiting`](crate::Waiting).
    Waiting = 0x83,
}

/// It is the same in every version, so that any two can refuse each other by name.
///
/// ```text
/// 0    1       2          4        8       16
/// | op | flags | sections | behind | id    |
/// ```
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    op: u8,
    /// [`BULK`](Self::BULK), [`PARTIAL`](Self::PARTIAL) and [`COUNTED`](Self::COUNTED).
    pub flags: u8,
    /// In a data request, the number of sections. In a reply, the descriptors passed with it.
    pub sections: u16,
    /// `id` minus the lowest id whose reply the client still awaits, or `u32::MAX` if that is more. In the
    /// reply to a pull, the server's count of loads.
    pub behind: u32,
    /// Rises with each request that a client makes of any server. A reply repeats it.
    pub id: u64,
}

/// The size of a [`Header`].
pub const HEADER_BYTES: usize = 16;
const _: () = assert!(size_of::<Header>() == HEADER_BYTES);

impl Header {
    /// The client holds other requests back for this one, so it must hear at once if it parks.
    pub const BULK: u8 = 1;
    /// This push leaves some servers out. If one of its tables needs every push, the reply has a body.
    pub const PARTIAL: u8 = 2;
    /// Of the servers that a partial push visits, this one counts it.
    pub const COUNTED: u8 = 4;

    /// A header with no flags and no sections.
    pub fn new(op: Op, id: u64) -> Self {
        Self {
            op: op as u8,
            id,
            ..Self::default()
        }
    }

    /// Copies the header out of `frame`, and returns it with the body.
    pub fn split(frame: &[u8]) -> Result<(Self, &[u8])> {
        Self::read_from_prefix(frame)
            .map_err(|_| Error::protocol(format!("a frame of {} bytes has no header", frame.len())))
    }

    /// What the frame is.
    pub fn op(&self) -> Result<Op> {
        use Op::*;
        [
            Pull, Push, Done, Confirm, Replicate, Control, Assign, Remove, PullInto, Failed,
            Waiting,
        ]
        .into_iter()
        .find(|&op| op as u8 == self.op)
        .ok_or_else(|| Error::protocol(format!("unknown operation {}", self.op)))
    }
}

/// Rounds a size up to the 8 bytes that every array is aligned to.
pub const fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(8)
}

/// Bytes aligned to 8. Its memory is kept, and not cleared, from one use to the next.
#[derive(Debug, Default)]
pub struct Frame {
    words: Vec<u64>,
    len: usize,
}

impl Frame {
    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        &self.words.as_bytes()[..self.len]
    }

    /// The contents.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.words.as_mut_bytes()[..self.len]
    }

    /// The memory held.
    pub fn capacity_bytes(&self) -> usize {
        self.words.capacity() * 8
    }

    /// Replaces the contents.
    pub fn set(&mut self, bytes: &[u8]) {
        self.len = 0;
        self.append(bytes.len()).copy_from_slice(bytes);
    }

    /// Like [`set`](Self::set), but lack of memory is an error and not an abort.
    pub fn try_set(&mut self, bytes: &[u8]) -> Result<()> {
        sparsewire_store::make_room(&mut self.words, bytes.len().div_ceil(8))?;
        self.set(bytes);
        Ok(())
    }

    /// Replaces the contents by a header.
    pub fn start(&mut self, op: Op) {
        self.set(Header::new(op, 0).as_bytes());
    }

    /// Replaces the contents by a frame with a JSON body.
    pub fn set_json(&mut self, op: Op, body: &impl Serialize) {
        let body = to_json(body);
        self.start(op);
        self.append(body.len()).copy_from_slice(&body);
    }

    /// The header of a frame that has been [started](Self::start).
    pub fn header_mut(&mut self) -> &mut Header {
        Header::mut_from_prefix(self.bytes_mut())
            .expect("the frame was started")
            .0
    }

    /// Adds `bytes` bytes of unspecified content, for the caller to fill.
    pub fn append(&mut self, bytes: usize) -> &mut [u8] {
        let start = self.len;
        self.len += bytes;
        if self.words.len() * 8 < self.len {
            self.words.resize(self.len.div_ceil(8), 0);
        }
        &mut self.words.as_mut_bytes()[start..self.len]
    }

    /// Shortens it to `bytes`, and adds zeros up to the next multiple of 8.
    pub fn truncate(&mut self, bytes: usize) {
        self.len = bytes.min(self.len);
        self.append(padded(self.len) - self.len).fill(0);
    }

    /// Adds an array of unspecified content, and zeros up to the next multiple of 8 bytes.
    pub fn append_array<T: FromBytes + IntoBytes + Immutable>(&mut self, len: usize) -> &mut [T] {
        let (array, padding) = self
            .append(padded(len * size_of::<T>()))
            .split_at_mut(len * size_of::<T>());
        padding.fill(0);
        array_mut(array)
    }
}

/// Views bytes of our own layout as an array.
pub fn array_mut<T: FromBytes + IntoBytes + Immutable>(bytes: &mut [u8]) -> &mut [T] {
    <[T]>::mut_from_bytes(bytes).expect("arrays are aligned to 8 bytes")
}

/// Takes a padded array of `len` items off the front of `bytes`.
pub fn take_array<'a, T: FromBytes + Immutable>(
    bytes: &mut &'a [u8],
    len: usize,
) -> Result<&'a [T]> {
    let short = || Error::protocol("a frame is shorter than its counts say");
    let (array, _) = <[T]>::ref_from_prefix_with_elems(bytes, len).map_err(|_| short())?;
    *bytes = bytes.get(padded(size_of_val(array))..).ok_or_else(short)?;
    Ok(array)
}

/// Encodes one of this crate's messages.
pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("messages have only string keys")
}

/// Decodes a JSON body.
pub fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| Error::protocol(format!("malformed message: {error}")))
}
