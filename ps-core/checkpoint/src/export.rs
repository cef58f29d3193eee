//! Writes tables' keys and weights as a single safetensors file.

use std::cmp::Reverse;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use safetensors::Dtype as Type;
use sparsewire_protocol::{Result, TableKind};
use sparsewire_store::{Dtype, Rounding};
use zerocopy::IntoBytes;

use crate::disk::create_private_file;
use crate::manifest::hex;
use crate::{Checkpoint, SavedTable, Tick, cannot, part};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Column {
    Keys,
    Weights,
    /// What an `int8` row is multiplied by.
    Scales,
}

struct Tensor<'a> {
    table: &'a SavedTable,
    column: Column,
    /// That of the table's weights in the file.
    dtype: Dtype,
    name: String,
    element: Type,
    shape: Vec<usize>,
}

fn tensors_of(table: &SavedTable, dtype: Option<Dtype>, is_alone: bool) -> Result<Vec<Tensor<'_>>> {
    let (spec, rows) = (table.spec(), table.len()? as usize);
    let dtype = dtype
        .filter(|_| !spec.kind.is_dense())
        .unwrap_or(spec.options.dtype);
    let tensor = |column, name: &str, element, shape| {
        let name = if is_alone {
            name.to_owned()
        } else {
            format!("{}.{name}", spec.name)
        };
        Tensor {
            table,
            column,
            dtype,
            name,
            element,
            shape,
        }
    };
    let weights = |shape| tensor(Column::Weights, "weights", part::type_of(dtype), shape);
    if let TableKind::Dense { shape } = &spec.kind {
        return Ok(vec![weights(shape.clone())]);
    }
    let mut tensors = vec![
        tensor(Column::Keys, "keys", Type::U64, vec![rows]),
        weights(vec![rows, table.dim()]),
    ];
    tensors.extend(
        (dtype == Dtype::Int8).then(|| tensor(Column::Scales, "scales", Type::F32, vec![rows])),
    );
    Ok(tensors)
}

impl Tensor<'_> {
    fn write(&self, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let Self { table, dtype, .. } = *self;
        let (keys, index) = (table.keys()?, table.index_with(&mut |_| Ok(()))?);
        if self.column == Column::Keys {
            return write(keys.as_bytes());
        }
        let (own, dim, width) = (
            table.spec().options.dtype,
            table.dim(),
            self.element.bitsize() / 8,
        );
        let (mut values, mut scratch, mut words) =
            (vec![0.0; dim], Vec::new(), vec![0.0; dtype.words(dim)]);
        // This leaves out the padding of a dense tensor's last piece.
        let mut left = self.shape.iter().product::<usize>() * width;
        for key in keys {
            let mut row = table.weights(index, index.rows[&key]);
            if dtype != own {
                part::decode(own, row, &mut scratch, &mut values);
                part::check_fits(key, &values, dtype).map_err(|error| {
                    error.context(format_args!("table {:?}", table.spec().name))
                })?;
                dtype.encode(&values, &mut words, Rounding::NEAREST);
                row = match self.column {
                    Column::Scales => words[words.len() - 1].as_bytes(),
                    _ => &words.as_bytes()[..dim * width],
                };
            }
            write(&row[..row.len().min(left)])?;
            left = left.saturating_sub(row.len());
        }
        Ok(())
    }
}

impl Checkpoint {
    /// Writes tables to `output`, which changes only if all goes well.
    ///
    /// Each has `keys` in rising order and `weights`, as `dtype` if that is given, and with `int8` their `scales`.
    /// A dense tensor has only `weights`, in its own shape and type. With several, each name starts with its
    /// table's and a dot.
    pub fn export(
        &self,
        tables: &[&str],
        dtype: Option<Dtype>,
        output: &Path,
        tick: Tick<'_>,
    ) -> Result<()> {
        let mut mapped = Vec::<SavedTable>::new();
        for name in std::collections::BTreeSet::from_iter(tables) {
            mapped.push(self.map(self.table(name)?)?);
        }
        let mut tensors = Vec::new();
        for table in &mapped {
            table.index_with(tick)?;
            tensors.extend(tensors_of(table, dtype, mapped.len() == 1)?);
        }
        // The widest types come first, so that each is aligned.
        tensors.sort_by_key(|tensor| Reverse(tensor.element.bitsize()));
        let header = part::header(
            tensors
                .iter()
                .map(|it| (&it.name, it.element, it.shape.clone())),
        )?;

        let mut temporary = output.as_os_str().to_owned();
        temporary.push(format!(
            ".{}.tmp",
            hex(getrandom::u64().map_err(cannot("write", output))?)
        ));
        let temporary = PathBuf::from(temporary);
        let file = create_private_file(&temporary).map_err(cannot("write", output))?;
        let mut buffer = BufWriter::with_capacity(1 << 20, &file);
        let mut write = |bytes: &[u8]| buffer.write_all(bytes).map_err(cannot("write", output));
        let written =
            write(&header).and_then(|()| tensors.iter().try_for_each(|it| it.write(&mut write)));
        let exported = written.and_then(|()| {
            let synced = buffer.flush().and_then(|()| file.sync_all());
            (synced.and_then(|()| fs::rename(&temporary, output))).map_err(cannot("write", output))
        });
        exported.inspect_err(|_| _ = fs::remove_file(&temporary))
    }
}
