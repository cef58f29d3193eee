//! The manifest, which describes a checkpoint and lists its parts.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::part::{Columns, MAX_HEADER_BYTES};
use crate::{RowSet, failure};
use sparsewire_protocol::limits::{MAX_SERVERS, MAX_TABLES};
use sparsewire_protocol::{CheckpointInfo, Placement, ServerId};
use sparsewire_protocol::{Result, TableSpec};
use sparsewire_store::optim::{Optimizer, Schedule};
use sparsewire_store::{Dtype, Layout};

const FORMAT: &str = "sparsewire-checkpoint";
/// The latest. A checkpoint is written in the first that can hold it.
const VERSION: u32 = 2;
/// Lists more than a million parts, which hold some 20 TiB.
pub(crate) const MAX_MANIFEST_BYTES: u64 = 256 << 20;
/// The store's own limit.
const MAX_STATE_LEN: usize = 1 << 28;
/// The manifest's checksum follows this text, and covers every byte after its own digits.
const SEAL: &str = "\"manifest_xxh3\": \"";
const DIGITS: usize = 16;

/// All that a checkpoint holds apart from rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Tells this save from any other, and starts the names of its parts.
    pub id: String,
    /// When it was committed, in milliseconds since 1970.
    pub saved_at_ms: u64,
    /// The number of servers that saved it.
    pub servers: usize,
    /// The global step.
    pub step: u64,
    /// The learning rate's schedule.
    pub schedule: Option<Schedule>,
    /// The optimizer of tables that have none of their own.
    pub default_optimizer: Option<Optimizer>,
    /// The tables, in order of creation.
    pub tables: Vec<TableEntry>,
}

/// One table of a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableEntry {
    /// Its definition, with its own optimizer as it was last set.
    pub definition: TableSpec,
    /// Its own optimizer at creation.
    pub created_with: Option<Optimizer>,
    /// The optimizer that the state belongs to: its own, or a default one.
    pub optimizer: Option<Optimizer>,
    /// Values of optimizer state in a row.
    pub state_len: usize,
    /// The optimizer's step count.
    pub updates: u64,
    /// Whether a dense tensor has had its `init`.
    pub initialised: bool,
    /// The files that hold its rows, in order of server and then of layer.
    pub parts: Vec<PartEntry>,
    /// The files that hold the keys that await admission.
    pub candidates: Vec<PartEntry>,
}

/// One safetensors file of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartEntry {
    /// Its name in the checkpoint's directory.
    pub file: String,
    /// The server that wrote it.
    pub server: ServerId,
    /// The rows in it.
    pub rows: u64,
    /// Its length.
    pub bytes: u64,
    /// The XXH3 hash of all its bytes, 64 bits in hexadecimal.
    pub xxh3: String,
    /// 0 for a whole save's rows. Each later layer has what one incremental save found changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub layer: u32,
    /// Whether it lists keys that are to be removed before its layer's rows are written.
    #[serde(default, skip_serializing_if = "is_default")]
    pub removes: bool,
    /// How much longer its rows have been idle than it says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub idle_us: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What every version of the manifest starts with.
#[derive(Serialize, Deserialize)]
struct Preamble {
    format: String,
    version: u32,
    manifest_xxh3: Option<String>,
}

pub(crate) fn hex(value: u64) -> String {
    format!("{value:016x}")
}

/// Where the digits of the manifest's own checksum end.
fn seal_end(json: &[u8]) -> Option<usize> {
    let mut windows = json.windows(SEAL.len());
    let start = windows.position(|window| window == SEAL.as_bytes())?;
    Some(start + SEAL.len() + DIGITS).filter(|&end| end <= json.len())
}

impl Manifest {
    /// The id of the save that a change of this number makes.
    pub fn id_of(number: u64) -> String {
        hex(number)
    }

    /// What a client is told of the checkpoint of this name.
    pub fn describe(&self, name: &str) -> CheckpointInfo {
        let mut info = CheckpointInfo::default();
        (info.name, info.id) = (name.to_owned(), self.id.clone());
        (info.saved_at_ms, info.step, info.bytes) = (self.saved_at_ms, self.step, self.bytes());
        info
    }

    pub(crate) fn to_json(&self) -> Vec<u8> {
        #[derive(Serialize)]
        struct File<'a> {
            #[serde(flatten)]
            preamble: Preamble,
            #[serde(flatten)]
            manifest: &'a Manifest,
        }
        let file = File {
            preamble: Preamble {
                format: FORMAT.into(),
                version: 1 + u32::from(self.tables.iter().any(TableEntry::needs_version_2)),
                manifest_xxh3: Some(hex(0)),
            },
            manifest: self,
        };
        let mut json = serde_json::to_vec_pretty(&file).expect("a manifest is plain data");
        json.push(b'\n');
        let end = seal_end(&json).expect("the preamble has a checksum");
        let checksum = hex(xxh3_64(&json[end..]));
        json[end - DIGITS..end].copy_from_slice(checksum.as_bytes());
        json
    }

    /// Reads a manifest and checks all that can be checked without its parts.
    pub(crate) fn parse(json: &[u8]) -> Result<Self> {
        let malformed = |error| failure(format!("it is not a valid manifest: {error}"));
        let preamble: Preamble = serde_json::from_slice(json).map_err(malformed)?;
        if preamble.format != FORMAT {
            return Err(failure("it is not a Sparsewire checkpoint's manifest"));
        }
        if !(1..=VERSION).contains(&preamble.version) {
            return Err(failure(format!(
                "its format is version {}, and this build reads up to version {VERSION}. Upgrade Sparsewire",
                preamble.version
            )));
        }
        if preamble.manifest_xxh3.is_some()
            && preamble.manifest_xxh3 != seal_end(json).map(|end| hex(xxh3_64(&json[end..])))
        {
            return Err(failure(
                "its checksum is wrong. If it was edited on purpose, remove its \"manifest_xxh3\"",
            ));
        }
        let manifest: Self = serde_json::from_slice(json).map_err(malformed)?;
        manifest.validate().map(|()| manifest)
    }

    fn validate(&self) -> Result<()> {
        if !(1..=MAX_SERVERS).contains(&self.servers) || self.tables.len() > MAX_TABLES {
            return Err(failure("its number of servers or tables is impossible"));
        }
        self.schedule.iter().try_for_each(Schedule::validate)?;
        (self.default_optimizer.iter()).try_for_each(Optimizer::validate)?;
        let (mut names, mut files) = (HashSet::new(), HashSet::new());
        for table in &self.tables {
            table.definition.validate()?;
            let name = table.name();
            if !names.insert(name) {
                return Err(failure(format!("it lists table {name:?} twice")));
            }
            if let Some(part) = table.files().find(|part| !files.insert(&part.file)) {
                return Err(failure(format!("it lists part {:?} twice", part.file)));
            }
            let checked = table.validate(self.servers);
            checked.map_err(|error| error.context(format_args!("table {name:?}")))?;
        }
        Ok(())
    }

    /// The length of all parts.
    pub fn bytes(&self) -> u64 {
        self.tables.iter().map(TableEntry::bytes).sum()
    }

    /// Adds the parts that another server wrote for the same save.
    pub(crate) fn merge(&mut self, share: Self) -> Result<()> {
        if self.tables.len() != share.tables.len() {
            return Err(failure("the servers saved different tables"));
        }
        for (ours, theirs) in self.tables.iter_mut().zip(share.tables) {
            let same_state = match (&ours.optimizer, &theirs.optimizer) {
                (Some(ours), Some(theirs)) => ours.keeps_state_of(theirs),
                (ours, theirs) => ours == theirs,
            };
            if !same_state
                || (ours.name(), ours.state_len) != (theirs.name(), theirs.state_len)
                || ours.definition.kind != theirs.definition.kind
            {
                return Err(failure(format!(
                    "the servers disagree on the definition or the optimizer of table {:?}",
                    ours.name()
                )));
            }
            ours.updates = ours.updates.max(theirs.updates);
            ours.parts.extend(theirs.parts);
            ours.candidates.extend(theirs.candidates);
        }
        Ok(())
    }
}

impl TableEntry {
    /// The table's name.
    pub fn name(&self) -> &str {
        &self.definition.name
    }

    /// Its rows, or a dense tensor's pieces, unless only reading its layers can tell.
    pub fn rows(&self) -> Option<u64> {
        let is_plain = self.parts.iter().all(|part| part.layer == 0);
        (self.definition.kind.fixed_rows()).or(is_plain.then(|| first_rows(&self.parts)))
    }

    /// The most incremental saves that lie on a whole one, on any server.
    pub fn layers(&self) -> u32 {
        self.files().map(|part| part.layer).max().unwrap_or(0)
    }

    /// The parts of one set.
    pub fn parts_mut(&mut self, set: RowSet) -> &mut Vec<PartEntry> {
        match set {
            RowSet::Rows => &mut self.parts,
            RowSet::Candidates => &mut self.candidates,
        }
    }

    /// One server's parts of a set, if they hold rows of this layout as they are.
    pub fn share(&self, set: RowSet, server: ServerId, layout: Layout) -> Option<Vec<PartEntry>> {
        let (parts, columns) = self.set(set);
        let own = parts.iter().filter(|part| part.server == server);
        (columns == layout.into()).then(|| own.cloned().collect())
    }

    /// The length of its parts.
    pub fn bytes(&self) -> u64 {
        self.files().map(|part| part.bytes).sum()
    }

    /// The parts of its rows and of its candidates.
    pub fn files(&self) -> impl Iterator<Item = &PartEntry> {
        self.parts.iter().chain(&self.candidates)
    }

    pub(crate) fn set(&self, set: RowSet) -> (&[PartEntry], Columns) {
        let options = &self.definition.options;
        let (parts, dim, state_len, dtype) = match set {
            RowSet::Rows => (
                &self.parts,
                self.definition.kind.row_len(),
                self.state_len,
                options.dtype,
            ),
            RowSet::Candidates => (&self.candidates, 1, 0, Dtype::Float32),
        };
        let is_dated = options.evicts();
        (
            parts,
            Columns {
                dim,
                state_len,
                dtype,
                is_dated,
            },
        )
    }

    fn needs_version_2(&self) -> bool {
        let options = &self.definition.options;
        self.layers() > 0
            || options.evicts()
            || (options.dtype, options.grad_dtype) != Default::default()
    }

    fn validate(&self, servers: usize) -> Result<()> {
        let options = &self.definition.options;
        let optimizers = [&options.optimizer, &self.created_with, &self.optimizer];
        (optimizers.into_iter().flatten()).try_for_each(Optimizer::validate)?;
        if options.optimizer.is_some() && options.optimizer != self.optimizer {
            return Err(failure("it has two different optimizers"));
        }
        if self.state_len > MAX_STATE_LEN || self.updates > i64::MAX as u64 {
            return Err(failure("its state's length or step count is impossible"));
        }
        if !self.candidates.is_empty() && options.admit_at.is_none_or(|nth| nth <= 1) {
            return Err(failure("it has candidates, but no admission"));
        }
        for set in [RowSet::Rows, RowSet::Candidates] {
            let (parts, columns) = self.set(set);
            parts.iter().try_for_each(|part| part.validate(columns))?;
            let is_array = self.definition.kind.fixed_rows().is_some();
            if parts
                .iter()
                .any(|part| part.removes && (is_array || part.layer == 0))
            {
                return Err(failure("it has removals where there can be none"));
            }
            if !parts.is_sorted_by_key(|part| (part.server, part.layer, !part.removes))
                || parts
                    .last()
                    .is_some_and(|part| part.server.index() >= servers)
            {
                return Err(failure("its parts are not in order of server and layer"));
            }
        }
        let Some(rows) = self.definition.kind.fixed_rows() else {
            return Ok(());
        };
        let placement = Placement::new(&self.definition, servers);
        let is_whole =
            |parts: &[PartEntry]| placement.rows_on(parts[0].server) == Some(first_rows(parts));
        let mut shares = self.parts.chunk_by(|a, b| a.server == b.server);
        if first_rows(&self.parts) != rows || !shares.all(is_whole) {
            return Err(failure(format!("its parts do not hold its {rows} rows")));
        }
        Ok(())
    }
}

fn first_rows(parts: &[PartEntry]) -> u64 {
    let first = parts.iter().filter(|part| part.layer == 0);
    first.map(|part| part.rows).sum()
}

impl PartEntry {
    /// Its columns, in a set that has these.
    pub(crate) fn columns(&self, of_set: Columns) -> Columns {
        if self.removes { Columns::KEYS } else { of_set }
    }

    /// After this, the part's length is a bounded amount of memory.
    fn validate(&self, columns: Columns) -> Result<()> {
        sparsewire_protocol::check_checkpoint_name(&self.file)?;
        let columns = self.columns(columns);
        let fits = (1..=columns.rows_a_part() as u64).contains(&self.rows)
            && (self.bytes.checked_sub(self.rows * columns.row_bytes()))
                .is_some_and(|header_bytes| header_bytes <= MAX_HEADER_BYTES);
        if fits {
            return Ok(());
        }
        Err(failure(format!(
            "part {:?} has the wrong shape: {} bytes cannot be {} rows of {} weights and {} values of state",
            self.file, self.bytes, self.rows, columns.dim, columns.state_len
        )))
    }
}
