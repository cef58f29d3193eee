//! `sparsewire checkpoint`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use serde_json::{Value, json};
use sparsewire::TableKind;
use sparsewire_checkpoint::{Checkpoint, MANIFEST, Manifest, TableEntry};

/// How often progress is printed where there is no terminal for a bar.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// Look into a checkpoint, or export a table from it. No server is needed.
#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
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
    /// Write one table's keys and weights as a safetensors file
    Export {
        /// The checkpoint's own directory: DIR/NAME
        path: PathBuf,
        /// The table or dense tensor
        #[arg(long, value_name = "NAME")]
        table: String,
        /// The file to write
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
}

pub(super) fn run(args: Args) -> anyhow::Result<u8> {
    match args.command {
        Command::Inspect {
            path,
            no_verify,
            json,
        } => {
            let checkpoint = open(&path)?;
            let manifest = checkpoint.manifest();
            if !no_verify {
                checkpoint.verify(&mut Meter::new("verifying").towards(manifest.bytes()))?;
            }
            let out = &mut io::stdout().lock();
            let printed = match json {
                true => writeln!(out, "{}", summary(manifest, !no_verify)),
                false => describe(out, manifest, !no_verify),
            };
            match printed {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
                _ => {}
            }
        }
        Command::Export {
            path,
            table,
            output,
        } => {
            let checkpoint = open(&path)?;
            let parts = &checkpoint.table(&table)?.parts;
            let bytes = parts.iter().map(|part| part.bytes).sum();
            checkpoint.export(&table, &output, &mut Meter::new("exporting").towards(bytes))?;
        }
    }
    Ok(0)
}

/// Takes the manifest's path as well as the directory's.
fn open(path: &Path) -> sparsewire::Result<Checkpoint> {
    let is_manifest = path.ends_with(MANIFEST) && path.is_file();
    Checkpoint::open(path.parent().filter(|_| is_manifest).unwrap_or(path))
}

/// A dense tensor's pieces are no business of its user.
fn rows(table: &TableEntry) -> Option<u64> {
    (!matches!(table.definition.kind, TableKind::Dense { .. })).then(|| table.rows())
}

fn summary(manifest: &Manifest, is_verified: bool) -> Value {
    let table = |table: &TableEntry| {
        json!({
            "name": table.name(),
            "kind": table.definition.kind,
            "options": table.definition.options,
            "rows": rows(table),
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
        "tables": manifest.tables.iter().map(table).collect::<Vec<_>>(),
    })
}

fn describe(out: &mut impl Write, manifest: &Manifest, is_verified: bool) -> io::Result<()> {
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
    for table in &manifest.tables {
        let rows = rows(table).map_or(String::new(), |rows| format!("{rows} rows, "));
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
