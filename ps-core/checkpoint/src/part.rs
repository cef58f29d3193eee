//! A part: some rows of one table, as a safetensors file with a tensor for each column.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use xxhash_rust::xxh3::Xxh3;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Disk, cannot, failure};
use sparsewire_protocol::Result;
use sparsewire_store::{Counters, Row};

/// The most bytes of rows in a part, unless one row is larger. A save or a load holds one part in
/// memory. Readers refuse larger parts, so this is part of the format.
const PART_BYTES: u64 = 16 << 20;
pub(crate) const MAX_HEADER_BYTES: u64 = 4096;

/// The widths of a part's tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Columns {
    pub dim: usize,
    pub state_len: usize,
}

/// A tensor's name, type and shape.
pub(crate) type Tensor = (&'static str, Dtype, Vec<usize>);

impl Columns {
    pub fn row_bytes(self) -> u64 {
        16 + 4 * (self.dim + self.state_len) as u64
    }

    pub fn rows_a_part(self) -> usize {
        (PART_BYTES / self.row_bytes()).max(1) as usize
    }

    fn tensors(self, rows: usize) -> [Tensor; 5] {
        [
            ("keys", Dtype::U64, vec![rows]),
            ("weights", Dtype::F32, vec![rows, self.dim]),
            ("state", Dtype::F32, vec![rows, self.state_len]),
            ("last_step", Dtype::U32, vec![rows]),
            ("pushes", Dtype::U32, vec![rows]),
        ]
    }
}

/// What a safetensors file has before its data, if `tensors` follow in this order.
pub(crate) fn header(tensors: impl IntoIterator<Item = Tensor>) -> Result<Vec<u8>> {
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
        (name.to_owned(), info)
    });
    let metadata = Metadata::new(None, infos.collect()).map_err(|e| failure(e.to_string()))?;
    let mut json = serde_json::to_vec(&metadata).expect("a header is plain data");
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([(json.len() as u64).as_bytes(), &json].concat())
}

/// The rows of a part that is being filled.
#[derive(Default)]
pub(crate) struct PartBuffer {
    keys: Vec<u64>,
    weights: Vec<f32>,
    state: Vec<f32>,
    last_step: Vec<u32>,
    pushes: Vec<u32>,
}

impl PartBuffer {
    pub fn with_capacity(columns: Columns, rows: usize) -> Self {
        Self {
            keys: Vec::with_capacity(rows),
            weights: Vec::with_capacity(rows * columns.dim),
            state: Vec::with_capacity(rows * columns.state_len),
            last_step: Vec::with_capacity(rows),
            pushes: Vec::with_capacity(rows),
        }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn push(&mut self, key: u64, row: Row<'_>) {
        self.keys.push(key);
        self.weights.extend_from_slice(row.weights);
        self.state.extend_from_slice(row.state);
        self.last_step.push(row.counters.last_step);
        self.pushes.push(row.counters.pushes);
    }

    /// Writes the part and empties the buffer. Returns the part's length and checksum.
    pub fn drain_to(
        &mut self,
        columns: Columns,
        disk: &dyn Disk,
        path: &Path,
    ) -> Result<(u64, u64)> {
        let header = header(columns.tensors(self.len()))?;
        let (mut bytes, mut hasher) = (0, Xxh3::new());
        let stretches = [
            &header,
            self.keys.as_bytes(),
            self.weights.as_bytes(),
            self.state.as_bytes(),
            self.last_step.as_bytes(),
            self.pushes.as_bytes(),
        ];
        disk.write_new(path, &stretches)
            .map_err(cannot("write", path))?;
        for stretch in stretches {
            hasher.update(stretch);
            bytes += stretch.len() as u64;
        }
        self.keys.clear();
        self.weights.clear();
        self.state.clear();
        self.last_step.clear();
        self.pushes.clear();
        Ok((bytes, hasher.digest()))
    }
}

/// The rows of a part that has been read.
pub(crate) struct Part<'a> {
    pub keys: &'a [u64],
    weights: &'a [f32],
    state: &'a [f32],
    last_step: &'a [u32],
    pushes: &'a [u32],
    columns: Columns,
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
        let [keys, weights, state, last_step, pushes] = columns.tensors(rows);
        Ok(Self {
            keys: view(&metadata, data, keys)?,
            weights: view(&metadata, data, weights)?,
            state: view(&metadata, data, state)?,
            last_step: view(&metadata, data, last_step)?,
            pushes: view(&metadata, data, pushes)?,
            columns,
        })
    }

    pub fn weights(&self) -> &'a [f32] {
        self.weights
    }

    pub fn row(&self, i: usize) -> Row<'a> {
        let Columns { dim, state_len } = self.columns;
        Row {
            weights: &self.weights[i * dim..][..dim],
            state: &self.state[i * state_len..][..state_len],
            counters: Counters {
                last_step: self.last_step[i],
                pushes: self.pushes[i],
            },
        }
    }
}

fn view<'a, T: FromBytes + Immutable>(
    metadata: &Metadata,
    data: &'a [u8],
    (name, dtype, shape): Tensor,
) -> Result<&'a [T]> {
    let info = metadata.info(name);
    let info = info.ok_or_else(|| failure(format!("it has no tensor {name:?}")))?;
    if (info.dtype, &info.shape) != (dtype, &shape) {
        return Err(failure(format!(
            "its tensor {name:?} has the wrong shape: {:?} {:?}, not {dtype:?} {shape:?}",
            info.dtype, info.shape
        )));
    }
    let (start, end) = info.data_offsets;
    (data.get(start..end))
        .and_then(|bytes| <[T]>::ref_from_bytes_with_elems(bytes, shape.iter().product()).ok())
        .ok_or_else(|| failure(format!("its tensor {name:?} is cut short or misaligned")))
}
