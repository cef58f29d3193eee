//! A load's part on one server: builds a checkpoint's tables beside the live ones, and puts them in place.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sparsewire_checkpoint::{Checkpoint, Loader, RowSet, TableEntry, failure};
use sparsewire_protocol::{Decision, ErrorKind, Result, TableId};
use sparsewire_store::Rows;
use sparsewire_store::optim::{Schedule, ScheduleFn};

use crate::catalog::Catalog;
use crate::contents::{Contents, stand_in};
use crate::evict::CLOCK_START_US;
use crate::journal::{Event, FOLLOWING};
use crate::lock::Work;
use crate::save::take_turn;
use crate::state::State;
use crate::table::{Claim, Table};
use crate::watch::Base;

const HINT: &str =
    "a load needs room beside the tables that it replaces, unless they are cleared first";

/// A server's share of a checkpoint, verified and ready.
pub(crate) struct Load {
    name: String,
    checkpoint: Checkpoint,
    tables: Vec<(TableEntry, Contents)>,
    /// Whether the step, the schedule and the default optimizer are loaded too.
    is_whole: bool,
    schedule: Option<(Schedule, ScheduleFn)>,
    bytes: u64,
}

impl Load {
    /// Builds this server's share of the named tables of a checkpoint, or of all. Nothing that is
    /// live changes.
    pub async fn stage(
        work: &Work,
        name: &str,
        names: Option<&[String]>,
        keep_modes: bool,
    ) -> Result<Self> {
        let (directory, _turn) = take_turn(work).await?;
        let (state, checkpoint) = (&*work.state, directory.open(name)?);
        let (place, manifest) = (state.place()?, checkpoint.manifest());
        let blame = |error| checkpoint.blame(error);
        let mut entries = manifest.tables.clone();
        if let Some(names) = names {
            names
                .iter()
                .try_for_each(|name| checkpoint.table(name).map(drop))?;
            entries.retain(|entry| names.contains(&entry.definition.name));
        }
        fit(&state.catalog.read(), &mut entries, keep_modes).map_err(blame)?;
        let mut schedule = None;
        if let (Some(saved), None) = (&manifest.schedule, names) {
            let rate = state
                .config
                .registry
                .schedule(saved)
                .map_err(|error| blame(error.into()))?;
            schedule = Some((saved.clone(), rate));
        }

        let source = checkpoint.source_for(place);
        let parts = entries.iter().flat_map(|entry| entry.files());
        let bytes = parts
            .filter(|part| part.is_from(source))
            .map(|part| part.bytes)
            .sum();
        work.progress.set_total(bytes);
        for entry in &entries {
            checkpoint.check_present(entry, source, &mut |units| work.tick(units))?;
        }
        let (mut tables, mut stand_in) = (Vec::new(), stand_in(state).ok());
        for entry in &entries {
            let contents = loop {
                match build(work, &checkpoint, entry).await {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        let made_room = stand_in
                            .take()
                            .map(|rows| vacate(work, &checkpoint, &entries, &rows));
                        if !made_room.transpose()?.unwrap_or(false) {
                            return Err(error.context(HINT));
                        }
                    }
                    built => break built?,
                }
            };
            tables.push((entry.clone(), contents));
        }
        Ok(Self {
            name: name.to_owned(),
            checkpoint,
            tables,
            is_whole: names.is_none(),
            schedule,
            bytes,
        })
    }

    /// The id of the save that was read, and the bytes.
    pub fn describe(&self) -> (Option<String>, u64) {
        (Some(self.checkpoint.manifest().id.clone()), self.bytes)
    }

    /// The live tables that it replaces, and those whose rate depends on the step that it sets.
    pub fn held(&self, catalog: &Catalog) -> Vec<TableId> {
        let names = std::collections::HashSet::<_>::from_iter(
            self.tables.iter().map(|(entry, _)| entry.name()),
        );
        catalog.ids_where(|table| {
            names.contains(&*table.spec.name) || (self.is_whole && table.spec.options.scheduled)
        })
    }

    /// Puts the tables in place, and returns what they replace. Pushes that await their round will
    /// apply to the loaded rows.
    pub fn commit(
        self,
        work: &Work,
        catalog: &mut Catalog,
        decision: &Decision,
    ) -> Result<Vec<Contents>> {
        let (state, manifest, mut replaced) = (&work.state, self.checkpoint.manifest(), Vec::new());
        catalog.checkpoint = Some(manifest.describe(&self.name));
        // A model's dense weights must not pass for those of a checkpoint that has none.
        let is_stale = |it: &&Table| {
            let is_replaced = || self.tables.iter().any(|new| new.0.name() == it.spec.name);
            it.spec.is_scratch() && it.loaded != 0 && !is_replaced()
        };
        let stale = catalog.tables().filter(is_stale);
        for name in Vec::from_iter(stale.map(|it| it.spec.name.clone())) {
            replaced.extend(catalog.remove(&name).map(|table| table.contents));
        }
        if self.is_whole {
            catalog.default_optimizer = manifest.default_optimizer.clone();
            catalog.schedule = self.schedule;
            let mut roster = state.roster.write();
            roster.restart_steps(manifest.step);
            let before = state.step.swap(manifest.step, SeqCst);
            drop(roster);
            for table in catalog.tables_mut() {
                table.step_offset = table.stamp(before).wrapping_sub(manifest.step as u32);
                table
                    .rounds()
                    .into_iter()
                    .for_each(|mut rounds| rounds.restart_steps(manifest.step));
            }
        }
        // The loaded rows are as idle as they were when they were saved.
        let step_offset = if self.is_whole {
            0
        } else {
            manifest.step.wrapping_sub(state.step()) as u32
        };
        for (entry, contents) in self.tables {
            let id = decision.id_for(entry.name(), work.id);
            let mut table = Table::new(state, id, entry.definition, contents, decision.generation)?;
            (table.created_with, table.step_offset, table.updates) =
                (entry.created_with, step_offset, entry.updates.into());
            table.note_use();
            table.loaded = decision.loads;
            let base = Base {
                id: manifest.id.clone(),
                step_offset: 0,
                now_us: CLOCK_START_US,
            };
            table.watch.begin(base, &table.contents, None);
            if entry.initialised {
                table.claim = Claim::Done.into();
            }
            replaced.extend(catalog.insert(table)?.map(|live| live.contents));
        }
        Ok(replaced)
    }
}

fn allocate(state: &State, entry: &TableEntry) -> Result<Contents> {
    let contents = Contents::allocate(state, &entry.definition, entry.optimizer.clone())?;
    match contents.rows.layout().state_len {
        state_len if state_len == entry.state_len => Ok(contents),
        state_len => Err(failure(format!(
            "table {:?} has the wrong shape: {} values of state a row, and its optimizer keeps {state_len}",
            entry.name(),
            entry.state_len
        ))),
    }
}

async fn build(work: &Work, checkpoint: &Checkpoint, entry: &TableEntry) -> Result<Contents> {
    let saved = checkpoint.table(entry.name())?;
    let contents = allocate(&work.state, entry).map_err(|error| checkpoint.blame(error))?;
    for set in RowSet::ALL {
        let Some(rows) = contents.set(set) else {
            continue;
        };
        let mut loader = Loader::new(
            checkpoint,
            saved,
            set,
            work.state.place()?,
            rows,
            CLOCK_START_US,
        );
        while loader.step(&mut |units| work.tick(units))? {
            work.pause(0).await?;
        }
    }
    Ok(contents)
}

/// Takes the memory of the arrays that are to be replaced and hold only their initial values, once the
/// checkpoint is known to be sound. Says whether there were any.
fn vacate(
    work: &Work,
    checkpoint: &Checkpoint,
    entries: &[TableEntry],
    stand_in: &Arc<Rows>,
) -> Result<bool> {
    let state = &*work.state;
    let spare = |catalog: &Catalog| {
        let live = entries
            .iter()
            .filter_map(|entry| catalog.named(entry.name()));
        let arrays =
            live.filter(|it| it.spec.kind.fixed_rows().is_some() && !it.contents.is_vacant);
        Vec::from_iter(arrays.filter(|it| it.is_pristine()).map(|it| it.id))
    };
    // A copy that follows does as its leader has, and then tries again.
    if state.term() == FOLLOWING || spare(&state.catalog.read()).is_empty() {
        return Ok(false);
    }
    let source = checkpoint.source_for(state.place()?);
    for entry in entries {
        checkpoint.verify_table(checkpoint.table(entry.name())?, source, &mut |_| {
            work.tick(1)
        })?;
    }
    let (_turn, mut catalog) = (work.turn()?, state.catalog.write());
    work.check()?;
    let ids = spare(&catalog);
    vacate_tables(&mut catalog, &ids, stand_in)?;
    state.record(|| Event::Vacate(ids), &[]);
    Ok(true)
}

pub(crate) fn vacate_tables(
    catalog: &mut Catalog,
    ids: &[TableId],
    stand_in: &Arc<Rows>,
) -> Result<()> {
    for &id in ids {
        let table = catalog.get_mut(id)?;
        table.replace_contents(table.contents.vacated(stand_in));
    }
    Ok(())
}

/// Refuses tables that clients' handles to the live ones could not use.
fn fit(catalog: &Catalog, entries: &mut [TableEntry], keep_modes: bool) -> Result<()> {
    let mut new = 0;
    for saved in entries.iter_mut().map(|entry| &mut entry.definition) {
        let Some(Table { spec: live, .. }) = catalog.named(&saved.name) else {
            new += 1;
            continue;
        };
        if keep_modes {
            saved.options.adopt_modes(&live.options);
        }
        if let Err(problem) = saved.can_replace(live) {
            let mut kept = saved.clone();
            kept.options.adopt_modes(&live.options);
            return Err(failure(format!(
                "table {:?} has {problem}: it was saved as ({saved}), and exists as ({live}). Drop the table, and the load will create it{}",
                saved.name,
                if kept.can_replace(live).is_ok() {
                    ", or load with keep_modes"
                } else {
                    ""
                }
            )));
        }
    }
    catalog.check_room(new)
}
