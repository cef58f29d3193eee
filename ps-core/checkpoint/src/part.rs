//! A part: some rows of one table, as a safetensors file with a tensor for each column.

use std::path::Path;

use memmap2::MmapMut;
use safetensors::Dtype as Type;
use safetensors::tensor::{Metadata, TensorInfo};
use xxhash_rust::xxh3::Xxh3;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Disk, cannot, failure};
use sparsewire_protocol::{Error, ErrorKind, Result};
use sparsewire_store::optim::vector;
use sparsewire_store::{Counters, Dtype, Layout, Row};

/// The most bytes of rows in a part, unless one row is larger. A save or a load holds one part in
/// memory. Readers refuse larger parts, so this is part of the format.
const PART_BYTES: u64 = 16 << 20;
pub(crate) const MAX_HEADER_BYTES: u64 = 4096;

/// The widths of a part's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Columns {
    pub dim: usize,
    pub state_len: usize,
    pub dtype: Dtype,
    /// Whether it says for how long each row has not been written.
    pub is_dated: bool,
}

/// A tensor's name, type and shape.
pub(crate) type Tensor = (&'static str, Type, Vec<usize>);

impl From<Layout> for Columns {
    fn from(layout: Layout) -> Self {
        let Layout {
            dim,
            state_len,
            dtype,
            is_dated,
            ..
        } = layout;
        Self {
            dim,
            state_len,
            dtype,
            is_dated,
        }
    }
}

pub(crate) fn type_of(dtype: Dtype) -> Type {
    match dtype {
        Dtype::Float32 => Type::F32,
        Dtype::BFloat16 => Type::BF16,
        Dtype::Float16 => Type::F16,
        Dtype::Int8 => Type::I8,
    }
}

impl Columns {
    /// Those of a list of removed keys.
    pub const KEYS: Self = Self {
        dim: 0,
        state_len: 0,
        dtype: Dtype::Float32,
        is_dated: false,
    };

    /// The bytes of a row in each of [`tensors`](Self::tensors).
    fn widths(self) -> [usize; 6] {
        if self == Self::KEYS {
            return [8, 0, 0, 0, 0, 0];
        }
        let weights = self.dim * type_of(self.dtype).bitsize() / 8;
        [
            8,
            8 * usize::from(self.is_dated),
            4 * self.state_len,
            4,
            4,
            weights,
        ]
    }

    pub fn row_bytes(self) -> u64 {
        self.widths().iter().sum::<usize>() as u64
    }

    pub fn rows_a_part(self) -> usize {
        (PART_BYTES / self.row_bytes()).max(1) as usize
    }

    /// The widest types come first, so that each is aligned.
    fn tensors(self, rows: usize) -> [Option<Tensor>; 6] {
        let keys = Some(("keys", Type::U64, vec![rows]));
        if self == Self::KEYS {
            return [keys, None, None, None, None, None];
        }
        [
            keys,
            self.is_dated.then(|| ("idle_us", Type::U64, vec![rows])),
            Some(("state", Type::F32, vec![rows, self.state_len])),
            Some(("last_step", Type::U32, vec![rows])),
            Some(("pushes", Type::U32, vec![rows])),
            Some(("weights", type_of(self.dtype), vec![rows, self.dim])),
        ]
    }
}

/// Memory for a part. It goes back to the system when it is dropped, which an allocator's need not.
pub(crate) fn memory(bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes.max(1)).map_err(|cause| {
        Error::new(
            ErrorKind::OutOfMemory,
            format!("no memory for a part of {bytes} bytes: {cause}"),
        )
    })
}

/// What a safetensors file has before its data, if `tensors` follow in this order.
pub(crate) fn header(
    tensors: impl IntoIterator<Item = (impl Into<String>, Type, Vec<usize>)>,
) -> Result<Vec<u8>> {
    let mut end = 0;
    let infos = tensors.into_iter().map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * (dtype.bitsize() / 8);
        let data_offsets = (start, end);
        let info = TensorInfo {
            dtype,
            shape,
            data_offsets,
        };
        (name.into(), info)
    });
    let metadata = Metadata::new(None, infos.collect()).map_err(|e| failure(e.to_string()))?;
    let mut json = serde_json::to_vec(&metadata).expect("a header is plain data");
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([(json.len() as u64).as_bytes(), &json].concat())
}

/// The rows of a part that is being filled.
pub(crate) struct PartBuffer {
    pub columns: Columns,
    /// Each column has room for a whole part.
    memory: MmapMut,
    capacity: usize,
    len: usize,
}

impl PartBuffer {
    pub fn new(columns: Columns) -> Result<Self> {
        Ok(Self {
            memory: memory(columns.rows_a_part() * columns.row_bytes() as usize)?,
            capacity: columns.rows_a_part(),
            columns,
            len: 0,
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    /// Adds a row whose weights are as they are stored.
    pub fn push(&mut self, key: u64, row: Row<'_>, idle_us: u64) {
        let Counters {
            last_step, pushes, ..
        } = &row.counters;
        let cells = [
            key.as_bytes(),
            idle_us.as_bytes(),
            row.state.as_bytes(),
            last_step.as_bytes(),
            pushes.as_bytes(),
            row.weights.as_bytes(),
        ];
        let mut start = 0;
        for (cell, width) in cells.into_iter().zip(self.columns.widths()) {
            self.memory[start + self.len * width..][..width].copy_from_slice(&cell[..width]);
            start += self.capacity * width;
        }
        self.len += 1;
    }

    /// Writes the part and empties the buffer. Returns the part's length and checksum.
    pub fn drain_to(&mut self, disk: &dyn Disk, path: &Path) -> Result<(u64, u64)> {
        let len = std::mem::take(&mut self.len);
        let header = header(self.columns.tensors(len).into_iter().flatten())?;
        let (mut stretches, mut start) = (vec![&header[..]], 0);
        for width in self.columns.widths() {
            stretches.push(&self.memory[start..][..len * width]);
            start += self.capacity * width;
        }
        disk.write_new(path, &stretches)
            .map_err(cannot("write", path))?;
        let mut hasher = Xxh3::new();
        stretches.iter().for_each(|stretch| hasher.update(stretch));
        Ok((
            stretches.iter().map(|it| it.len() as u64).sum(),
            hasher.digest(),
        ))
    }
}

/// The rows of a part that has been read.
pub(crate) struct Part<'a> {
    pub keys: &'a [u64],
    idle_us: &'a [u64],
    pub weights: &'a [u8],
    state: &'a [f32],
    last_step: &'a [u32],
    pushes: &'a [u32],
    pub columns: Columns,
}

/// Copies a part's weights of one row to as many words as a table of that type has for them.
pub(crate) fn copy_words(weights: &[u8], words: &mut [f32]) {
    let (bytes, padding) = words.as_mut_bytes().split_at_mut(weights.len());
    bytes.copy_from_slice(weights);
    padding.fill(0);
}

/// Decodes them to `values`, by way of `words`.
pub(crate) fn decode(dtype: Dtype, weights: &[u8], words: &mut Vec<f32>, values: &mut [f32]) {
    words.resize(dtype.words(values.len()), 0.0);
    copy_words(weights, words);
    dtype.decode(values.len(), words, None, values);
}

/// Refuses a row that would not keep its size as `dtype`.
pub(crate) fn check_fits(key: u64, values: &[f32], dtype: Dtype) -> Result<()> {
    match vector::all_within(values, dtype.max()) {
        true => Ok(()),
        false => Err(failure(format!(
            "key {key} has a weight that {dtype} cannot hold"
        ))),
    }
}

impl<'a> Part<'a> {
    /// Views a file, aligned to 8 bytes, that must have `rows` rows of `columns`.
    pub(crate) fn parse(file: &'a [u8], columns: Columns, rows: usize) -> Result<Self> {
        // `SafeTensors::deserialize` adds up lengths from the file without checking for overflow.
        let (json, data) = (file.split_first_chunk())
            .and_then(|(len, rest)| rest.split_at_checked(usize::from_le_bytes(*len)))
            .filter(|(json, _)| json.len() as u64 <= MAX_HEADER_BYTES)
            .ok_or_else(|| failure("it has no safetensors header"))?;
        let metadata: Metadata = serde_json::from_slice(json)
            .map_err(|error| failure(format!("its safetensors header is invalid: {error}")))?;
        let [keys, idle_us, state, last_step, pushes, weights] = columns.tensors(rows);
        Ok(Self {
            keys: view(&metadata, data, keys)?,
            idle_us: view(&metadata, data, idle_us)?,
            weights: view(&metadata, data, weights)?,
            state: view(&metadata, data, state)?,
            last_step: view(&metadata, data, last_step)?,
            pushes: view(&metadata, data, pushes)?,
            columns,
        })
    }

    /// The weights of row `i`, in the part's type.
    pub fn weights(&self, i: usize) -> &'a [u8] {
        let width = self.weights.len() / self.keys.len();
        &self.weights[i * width..][..width]
    }

    pub fn state(&self, i: usize) -> &'a [f32] {
        &self.state[i * self.columns.state_len..][..self.columns.state_len]
    }

    /// Those of row `i`, in a table whose clock shows `now_us`.
    pub fn counters(&self, i: usize, now_us: u64) -> Counters {
        Counters {
            last_step: self.last_step[i],
            pushes: self.pushes[i],
            written_us: now_us.saturating_sub(self.idle_us.get(i).copied().unwrap_or(0)),
        }
    }
}

fn view<'a, T: FromBytes + Immutable>(
    metadata: &Metadata,
    data: &'a [u8],
    tensor: Option<Tensor>,
) -> Result<&'a [T]> {
    let Some((name, dtype, shape)) = tensor else {
        return Ok(&[]);
    };
    let info = metadata.info(name);
    let info = info.ok_or_else(|| failure(format!("it has no tensor {name:?}")))?;
    if (info.dtype, &info.shape) != (dtype, &shape) {
        return Err(failure(format!(
            "its tensor {name:?} has the wrong shape: {:?} {:?}, not {dtype:?} {shape:?}",
            info.dtype, info.shape
        )));
    }
    let (start, end) = info.data_offsets;
    let len = shape.iter().product::<usize>() * (dtype.bitsize() / 8) / size_of::<T>();
    (data.get(start..end))
        .and_then(|bytes| <[T]>::ref_from_bytes_with_elems(bytes, len).ok())
        .ok_or_else(|| failure(format!("its tensor {name:?} is cut short or misaligned")))
}
