//! A data request's sections: one table's keys, bags and values each.

use sparsewire_store::Dtype;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::limits::{MAX_DIM, MAX_KEYS};
use crate::{Error, Result, Round, TableId};
use crate::{Frame, Header, Op, take_array};

/// ```text
/// 0       8       12     16    20      22        23  24
/// | table | epoch | keys | dim | flags | element | 0 |
///   if ROUND:    generation: u64, number: u64
///   keys: u64[keys]
///   if POOLED:   bags: u32, entries: u32, ends: u32[bags], rows: u32[entries]
///   if WEIGHTED: weights: f32[entries]
///   in a push or an assign: values: element[dim * (bags if POOLED, else keys)]
///   if RATE:     lr: f64
///   if STATE:    state_len: u32, state: f32[state_len * keys]
/// ```
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct SectionHeader {
    table: u64,
    epoch: u32,
    keys: u32,
    dim: u32,
    flags: u16,
    element: u8,
    zero: u8,
}

/// The rows that a section is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The table.
    pub table: TableId,
    /// The epoch of the [map](crate::ShardMap) that sent these keys here.
    pub epoch: u32,
    /// Values in a row.
    pub dim: usize,
    /// The type of those that it carries, or asks for. Each row is padded to 32 bits.
    pub element: Dtype,
    /// In a synchronous push, the first round that it may join.
    pub round: Option<Round>,
}

/// A section's flags.
pub mod flag {
    /// Bags follow the keys.
    pub const POOLED: u16 = 1;
    /// The bags' entries have weights.
    pub const WEIGHTED: u16 = 1 << 1;
    /// Pull: pool by maximum, not by sum.
    pub const MAX: u16 = 1 << 2;
    /// Pull: give zeros for missing rows.
    pub const ZEROS: u16 = 1 << 3;
    /// Pull: wait only until the worker may stage another push.
    pub const ROOM: u16 = 1 << 4;
    /// Push: no key is listed twice, so the server need not look for duplicates.
    pub const DISTINCT: u16 = 1 << 5;
    /// Push: further pieces of this push follow.
    pub const MORE: u16 = 1 << 6;
    /// Push: this piece continues the previous one.
    pub const CONTINUED: u16 = 1 << 7;
    /// Push: a learning rate for this step follows the values.
    pub const RATE: u16 = 1 << 8;
    /// Push: the worker has no gradient. A round of only such pushes is no step.
    pub const NO_GRADIENT: u16 = 1 << 9;
    /// Assign: the rows' optimizer state follows the values.
    pub const STATE: u16 = 1 << 10;

    /// Push: a round comes before the keys.
    pub const ROUND: u16 = 1 << 11;

    pub(super) const KNOWN: u16 = (1 << 12) - 1;
}

/// Bags over a section's keys.
#[derive(Clone, Copy, Debug)]
pub struct WireBags<'a> {
    /// Where each bag's entries end.
    pub ends: &'a [u32],
    /// For each entry, the position of its key.
    pub rows: &'a [u32],
    /// For each entry, its weight.
    pub weights: Option<&'a [f32]>,
}

/// A decoded section. Its arrays have consistent lengths.
#[derive(Clone, Copy, Debug)]
pub struct Section<'a> {
    /// Which rows are meant.
    pub target: Target,
    /// The [`flag`]s.
    pub flags: u16,
    /// The keys.
    pub keys: &'a [u64],
    /// The bags, if it is pooled.
    pub bags: Option<WireBags<'a>>,
    /// Gradients or rows, in a push or an assign.
    pub values: &'a [f32],
    /// The learning rate of a push that has its own.
    pub lr: Option<f64>,
    /// In an assign that has it, the values of optimizer state in a row, and those of all rows.
    pub state: Option<(usize, &'a [f32])>,
}

impl Section<'_> {
    /// Whether `flag` is set.
    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    /// The 32-bit words of the values in a push, or in the reply to a pull.
    pub fn values_len(&self) -> usize {
        let Target { dim, element, .. } = self.target;
        self.bags.map_or(self.keys.len(), |bags| bags.ends.len()) * element.words(dim)
    }
}

/// The sections of a request that is known to be well formed.
#[derive(Clone, Copy, Debug)]
pub struct Sections<'a> {
    body: &'a [u8],
    left: u16,
    with_values: bool,
}

impl<'a> Sections<'a> {
    /// Checks the whole of `body`, which is aligned to 8 bytes and private to this process.
    pub fn parse(header: &Header, body: &'a [u8]) -> Result<Self> {
        let op = header.op()?;
        let sections = Self {
            body,
            left: header.sections,
            with_values: matches!(op, Op::Push | Op::Assign),
        };
        let mut rest = sections;
        for _ in 0..header.sections {
            let section = rest.take_section()?;
            let Some(bags) = section.bags else { continue };
            if !matches!(op, Op::Pull | Op::Push) {
                return Err(Error::protocol("only a pull or a push can be pooled"));
            }
            let last_end = bags.ends.last().map_or(0, |&end| end as usize);
            if !bags.ends.is_sorted() || last_end != bags.rows.len() {
                return Err(Error::protocol(
                    "bags' ends must rise to the number of entries",
                ));
            }
            if bags
                .rows
                .iter()
                .max()
                .is_some_and(|&row| row as usize >= section.keys.len())
            {
                return Err(Error::protocol("a bag's entry points past the keys"));
            }
        }
        if !rest.body.is_empty() {
            return Err(Error::protocol("a frame is longer than its counts say"));
        }
        Ok(sections)
    }

    #[inline]
    fn take_section(&mut self) -> Result<Section<'a>> {
        let body = &mut self.body;
        let SectionHeader {
            table,
            epoch,
            keys,
            dim,
            flags,
            element,
            zero,
        } = take_array(body, 1)?[0];
        if flags & !flag::KNOWN != 0 || zero != 0 {
            return Err(Error::protocol(format!("unknown section flags {flags:#x}")));
        }
        if !(1..=MAX_DIM).contains(&(dim as usize)) {
            return Err(Error::protocol(format!("a section has dimension {dim}")));
        }
        let is_allowed = |it: &Dtype| *it == Dtype::Float32 || flags & flag::POOLED == 0;
        let Some(element) = Dtype::from_code(element).filter(is_allowed) else {
            return Err(Error::protocol(format!(
                "a section cannot have element type {element}"
            )));
        };
        let mut target = Target {
            table: TableId(table),
            epoch,
            dim: dim as usize,
            element,
            round: None,
        };
        if flags & flag::ROUND != 0 {
            let [generation, number] = take_array(body, 1)?[0];
            target.round = Some(Round { generation, number });
        }
        let keys = take_array(body, count(keys)?)?;
        let mut section = Section {
            target,
            flags,
            keys,
            bags: None,
            values: &[],
            lr: None,
            state: None,
        };
        if section.has(flag::POOLED) {
            let counts: &[u32] = take_array(body, 2)?;
            let (ends, entries) = (take_array(body, count(counts[0])?)?, count(counts[1])?);
            let rows = take_array(body, entries)?;
            let weights = section
                .has(flag::WEIGHTED)
                .then(|| take_array(body, entries))
                .transpose()?;
            section.bags = Some(WireBags {
                ends,
                rows,
                weights,
            });
        }
        if self.with_values {
            section.values = take_array(body, section.values_len())?;
        }
        if section.has(flag::RATE) {
            section.lr = Some(take_array(body, 1)?[0]);
        }
        if section.has(flag::STATE) {
            let state_len = take_array::<u32>(body, 1)?[0] as usize;
            section.state = Some((state_len, take_array(body, state_len * keys.len())?));
        }
        if section.has(flag::NO_GRADIENT) && !keys.is_empty() {
            return Err(Error::protocol("a push without a gradient has keys"));
        }
        Ok(section)
    }
}

fn count(count: u32) -> Result<usize> {
    match count as usize {
        count if count > MAX_KEYS => Err(Error::limit("keys or bags", count, MAX_KEYS)),
        count => Ok(count),
    }
}

impl<'a> Iterator for Sections<'a> {
    type Item = Section<'a>;

    #[inline]
    fn next(&mut self) -> Option<Section<'a>> {
        self.left = self.left.checked_sub(1)?;
        self.take_section().ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left.into(), Some(self.left.into()))
    }
}

impl ExactSizeIterator for Sections<'_> {}

impl Frame {
    /// Adds a section to a started frame. In a push or an assign the caller then appends the values.
    pub fn append_section(
        &mut self,
        target: Target,
        mut flags: u16,
        keys: &[u64],
        bags: Option<WireBags<'_>>,
    ) {
        if let Some(bags) = bags {
            flags |= flag::POOLED | bags.weights.map_or(0, |_| flag::WEIGHTED);
        }
        flags |= target.round.map_or(0, |_| flag::ROUND);
        self.header_mut().sections += 1;
        self.append_copy(&[SectionHeader {
            table: target.table.0,
            epoch: target.epoch,
            keys: keys.len() as u32,
            dim: target.dim as u32,
            flags,
            element: target.element as u8,
            zero: 0,
        }]);
        if let Some(round) = target.round {
            self.append_copy(&[round.generation, round.number]);
        }
        self.append_copy(keys);
        if let Some(bags) = bags {
            self.append_copy(&[bags.ends.len() as u32, bags.rows.len() as u32]);
            self.append_copy(bags.ends);
            self.append_copy(bags.rows);
            self.append_copy(bags.weights.unwrap_or_default());
        }
    }

    /// Adds a padded copy of `array`.
    pub fn append_copy<T: FromBytes + IntoBytes + Immutable + Copy>(&mut self, array: &[T]) {
        self.append_array(array.len()).copy_from_slice(array);
    }
}
