//! `sparsewire checkpoint`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sparsewire::{CheckpointInfo, Dtype};
use sparsewire_checkpoint::{Checkpoint, Directory, Manifest, TableEntry};

use super::stats::columns;

/// How often progress is printed where there is no terminal for a bar.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// List checkpoints, look into one, or export its tables. No server is needed.
#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the checkpoints in a directory, the oldest first
    List {
        /// What the servers' --checkpoint-dir is
        directory: PathBuf,
        /// Print one JSON array
        #[arg(long)]
        json: bool,
    },
    /// List a checkpoint's tables, and verify every part
    Inspect {
        /// The checkpoint's own directory: DIR/NAME
        path: PathBuf,
        /// Read only the manifest
        #[arg(long)]
        no_verify: bool,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Write tables' sorted keys and weights as a safetensors file
    Export {
        /// The checkpoint's own directory: DIR/NAME
        path: PathBuf,
        /// A table or dense tensor; repeat it for several. By default all
        #[arg(long, value_name = "NAME")]
        table: Vec<String>,
        /// The type of the tables' weights: float32, bfloat16, float16 or int8. By default each one's own
        #[arg(long, value_name = "TYPE")]
        dtype: Option<Dtype>,
        /// The file to write
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
}

pub(super) fn run(args: Args) -> anyhow::Result<u8> {
    let out = &mut io::stdout().lock();
    let printed = match args.command {
        Command::List { directory, json } => {
            let checkpoints = Directory::find(&directory)?.list()?;
            match json {
                true => writeln!(out, "{}", json!(checkpoints)),
                false => list(out, &checkpoints),
            }
        }
        Command::Inspect {
            path,
            no_verify,
            json,
        } => {
            let checkpoint = Checkpoint::open(&path)?;
            let manifest = checkpoint.manifest();
            if !no_verify {
                checkpoint.verify(&mut Meter::new("verifying").towards(manifest.bytes()))?;
            }
            let rows = manifest
                .tables
                .iter()
                .map(|it| rows(&checkpoint, it, !no_verify));
            let rows = rows.collect::<sparsewire::Result<Vec<_>>>()?;
            match json {
                true => writeln!(out, "{}", summary(manifest, &rows, !no_verify)),
                false => describe(out, manifest, &rows, !no_verify),
            }
        }
        Command::Export {
            path,
            table,
            dtype,
            output,
        } => {
            let checkpoint = Checkpoint::open(&path)?;
            let mut names = Vec::from_iter(table.iter().map(String::as_str));
            if names.is_empty() {
                let tables = checkpoint.manifest().tables.iter();
                names.extend(
                    tables
                        .filter(|it| !it.definition.is_scratch())
                        .map(TableEntry::name),
                );
            }
            let parts = names
                .iter()
                .flat_map(|name| checkpoint.table(name))
                .flat_map(|it| &it.parts);
            let mut tick = Meter::new("exporting").towards(parts.map(|part| part.bytes).sum());
            checkpoint.export(&names, dtype, &output, &mut tick)?;
            Ok(())
        }
    };
    match printed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

fn list(out: &mut impl Write, checkpoints: &[CheckpointInfo]) -> io::Result<()> {
    let line = |it: &CheckpointInfo| {
        let saved_at = SystemTime::UNIX_EPOCH + Duration::from_millis(it.saved_at_ms);
        let age = HumanDuration(saved_at.elapsed().unwrap_or_default());
        [
            it.name.clone(),
            it.step.to_string(),
            HumanBytes(it.bytes).to_string(),
            format!("{age} ago"),
        ]
    };
    let mut lines = vec![["NAME", "STEP", "SIZE", "SAVED"].map(Into::into)];
    lines.extend(checkpoints.iter().map(line));
    write!(out, "{}", columns(lines, 1..3))
}

/// A dense tensor's pieces are no business of its user. A table that was saved in layers has to be read.
fn rows(
    checkpoint: &Checkpoint,
    table: &TableEntry,
    may_read: bool,
) -> sparsewire::Result<Option<u64>> {
    match table.rows() {
        _ if table.definition.kind.is_dense() => Ok(None),
        None if may_read => checkpoint.map(table)?.len().map(Some),
        rows => Ok(rows),
    }
}

fn summary(manifest: &Manifest, rows: &[Option<u64>], is_verified: bool) -> Value {
    let table = |(table, rows): (&TableEntry, &Option<u64>)| {
        json!({
            "name": table.name(),
            "kind": table.definition.kind,
            "options": table.definition.options,
            "rows": rows,
            "layers": table.layers(),
            "updates": table.updates,
            "bytes": table.bytes(),
        })
    };
    json!({
        "saved_at_ms": manifest.saved_at_ms,
        "servers": manifest.servers,
        "step": manifest.step,
        "schedule": manifest.schedule,
        "default_optimizer": manifest.default_optimizer,
        "bytes": manifest.bytes(),
        "verified": is_verified,
        "tables": manifest.tables.iter().zip(rows).map(table).collect::<Vec<_>>(),
    })
}

fn describe(
    out: &mut impl Write,
    manifest: &Manifest,
    rows: &[Option<u64>],
    is_verified: bool,
) -> io::Result<()> {
    // Names come from a file, and must not reach the terminal as control characters.
    let mut line = |text: String| {
        let escape = |c: char| match c.is_control() {
            true => c.escape_default().to_string(),
            false => c.to_string(),
        };
        writeln!(out, "{}", text.chars().map(escape).collect::<String>())
    };
    let checked = if is_verified { "" } else { "not " };
    let size = HumanBytes(manifest.bytes());
    line(format!("step       {}", manifest.step))?;
    line(format!("servers    {}", manifest.servers))?;
    line(format!("size       {size}, {checked}verified"))?;
    if let Some(schedule) = &manifest.schedule {
        line(format!("schedule   {schedule}"))?;
    }
    if let Some(optimizer) = &manifest.default_optimizer {
        line(format!("optimizer  {optimizer}, for tables that have none"))?;
    }
    for (table, rows) in manifest.tables.iter().zip(rows) {
        let rows = rows.map_or(String::new(), |rows| format!("{rows} rows, "));
        let (name, size) = (table.name(), HumanBytes(table.bytes()));
        line(format!(
            "table      {name:?}: {rows}{} updates, {size}",
            table.updates
        ))?;
        line(format!("           {}", table.definition))?;
    }
    Ok(())
}

/// Shows progress on stderr: a bar on a terminal, and elsewhere a line now and then.
#[derive(Clone)]
pub(super) struct Meter {
    bar: ProgressBar,
    printed_at: Arc<Mutex<Instant>>,
}

impl Meter {
    pub fn new(verb: &'static str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta}");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        Self {
            bar: bar.with_message(verb).with_finish(ProgressFinish::AndClear),
            printed_at: Arc::new(Mutex::new(Instant::now())),
        }
    }

    pub fn set(&self, done: u64, total: u64) {
        self.bar.set_length(total);
        self.bar.set_position(done);
        let mut printed_at = self.printed_at.lock();
        if self.bar.is_hidden() && printed_at.elapsed() >= LINE_INTERVAL {
            *printed_at = Instant::now();
            let (verb, done, total) = (self.bar.message(), HumanBytes(done), HumanBytes(total));
            _ = writeln!(io::stderr(), "{verb}: {done} of {total}");
        }
    }

    /// Adds up stretches of work.
    fn towards(self, total: u64) -> impl FnMut(u64) -> sparsewire::Result<()> {
        move |bytes| {
            self.set(self.bar.position() + bytes, total);
            Ok(())
        }
    }
}
