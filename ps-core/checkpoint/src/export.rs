//! Writes one table's keys and weights as a single safetensors file.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use zerocopy::IntoBytes;

use crate::disk::create_private_file;
use crate::manifest::hex;
use crate::{Checkpoint, RowSet, TableEntry, Tick, cannot, part};
use sparsewire_protocol::{Result, TableKind};

/// Ids of a bounded table that are written at once.
const IDS_AT_ONCE: u64 = 1 << 16;

impl Checkpoint {
    /// Streams a table to `output`, which changes only if all goes well.
    ///
    /// The file has `keys` and `weights`, a bounded table's in order of id. A dense tensor's has
    /// only `weights`, in the tensor's shape.
    pub fn export(&self, table: &str, output: &Path, tick: Tick<'_>) -> Result<()> {
        let table = self.table(table)?;
        self.check_present(table, None, &mut |_| Ok(()))?;
        let mut temporary = output.as_os_str().to_owned();
        temporary.push(format!(
            ".{}.tmp",
            hex(getrandom::u64().map_err(cannot("write", output))?)
        ));
        let temporary = PathBuf::from(temporary);
        let file = create_private_file(&temporary).map_err(cannot("write", output))?;
        let write = |at, bytes: &[u8]| {
            file.write_all_at(bytes, at)
                .map_err(cannot("write", output))
        };
        let exported = self.export_with(table, &write, tick).and_then(|()| {
            let renamed = file
                .sync_all()
                .and_then(|()| fs::rename(&temporary, output));
            renamed.map_err(cannot("write", output))
        });
        exported.inspect_err(|_| _ = fs::remove_file(&temporary))
    }

    fn export_with(
        &self,
        table: &TableEntry,
        write: &dyn Fn(u64, &[u8]) -> Result<()>,
        tick: Tick<'_>,
    ) -> Result<()> {
        let kind = &table.definition.kind;
        let (rows, dim) = (table.rows(), kind.row_len());
        let (key_count, shape) = match kind {
            TableKind::Dense { shape } => (None, shape.clone()),
            _ => (Some(rows), vec![rows as usize, dim]),
        };
        let element = part::type_of(table.definition.options.dtype);
        let (width, values) = (element.bitsize() / 8, shape.iter().product::<usize>());
        let keys = key_count.map(|rows| ("keys", Dtype::U64, vec![rows as usize]));
        let header = part::header(keys.into_iter().chain([("weights", element, shape)]))?;
        write(0, &header)?;
        let keys_at = header.len() as u64;
        let weights_at = keys_at + 8 * key_count.unwrap_or(0);
        // This leaves out the padding of a dense tensor's last piece.
        let write_weights = |row: u64, weights: &[u8]| {
            let first = row as usize * dim;
            let weights = &weights[..weights.len().min(width * values.saturating_sub(first))];
            write(weights_at + (width * first) as u64, weights)
        };
        let mut written = 0;
        self.read(table, RowSet::Rows, tick, &mut |part| {
            if kind.fixed_rows().is_none() {
                write(keys_at + 8 * written, part.keys.as_bytes())?;
                write_weights(written, part.weights)?;
                written += part.keys.len() as u64;
                return Ok(());
            }
            let mut weights = part.weights;
            part.keys.chunk_by(|a, b| a + 1 == *b).try_for_each(|run| {
                let run_weights = weights.split_off(..run.len() * dim * width);
                write_weights(run[0], run_weights.expect("a part has a row for each key"))
            })
        })?;
        if let TableKind::Bounded { .. } = kind {
            for first in (0..rows).step_by(IDS_AT_ONCE as usize) {
                let ids: Vec<u64> = (first..rows.min(first + IDS_AT_ONCE)).collect();
                write(keys_at + 8 * first, ids.as_bytes())?;
            }
        }
        Ok(())
    }
}
