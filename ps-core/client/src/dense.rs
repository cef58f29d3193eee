//! The handle to a dense tensor, which the servers store as a bounded table of equal pieces.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::thread::LocalKey;
use std::time::Duration;

use crate::push::finish_write;
use crate::recycle::{Recycle, Recycled, Shelf};
use crate::{Error, ErrorKind, Optimizer, Result, TableKind, TableSpec, TableStats};
use crate::{PendingPull, PendingPush, Pull, Push, Table};
use sparsewire_protocol::finite::{first_beyond, refusal};
use sparsewire_protocol::{Op, flag};

/// Pieces for one server in one request.
const PIECES_A_REQUEST: usize = 2;
/// Requests to one server that a waiting caller keeps in flight. Few enough to stay in cache.
const WINDOW: usize = 6;

/// A tensor of `f32` in row-major order. Handles are cheap to clone, and threads may share one.
///
/// A tensor of up to 16,384 values is on one server, and is read and updated as a whole. A larger
/// one is cut into pieces of at most that size, which are dealt evenly to the servers; under
/// asynchronous pushes each piece is updated as a whole, one after another.
///
/// ```no_run
/// # use sparsewire::*;
/// # let client = Client::connect(&ClientConfig::from_env()?)?;
/// let bias = client.dense_tensor("bias", &[2], &TableOptions::new(Optimizer::sgd(0.5)))?;
/// bias.init(&[1.0, 2.0])?;
///
/// let mut value = [0.0; 2];
/// bias.push_pull(&[2.0, 2.0], &mut value)?;
/// assert_eq!(value, [0.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct DenseTensor {
    pub(crate) pieces: Table,
    shape: Vec<usize>,
    len: usize,
    /// The pieces' keys: 0, 1, and so on.
    pub(crate) keys: std::sync::Arc<[u64]>,
}

/// Room for the end of a tensor with its padding.
#[derive(Default)]
struct Tail(Vec<f32>);

impl Recycle for Tail {
    fn shelf() -> &'static LocalKey<RefCell<Shelf<Self>>> {
        thread_local!(static SHELF: RefCell<Shelf<Tail>> = const { Shelf::new() });
        &SHELF
    }

    fn reset(&mut self) -> usize {
        self.0.clear();
        self.0.capacity() * 4
    }
}

/// Has `read` fill `out`'s whole pieces in place, and a padded last one through scratch.
fn read_padded(
    out: &mut [f32],
    piece_len: usize,
    read: impl FnOnce(&mut [&mut [f32]]) -> Result<()>,
) -> Result<()> {
    let (whole, rest) = out.split_at_mut(out.len() - out.len() % piece_len);
    if rest.is_empty() {
        return read(&mut [whole]);
    }
    let mut tail = Recycled::<Tail>::new();
    tail.0.resize(piece_len, 0.0);
    read(&mut [whole, &mut tail.0])?;
    rest.copy_from_slice(&tail.0[..rest.len()]);
    Ok(())
}

impl DenseTensor {
    pub(crate) fn new(pieces: Table) -> Result<Self> {
        let TableKind::Dense { shape } = pieces.spec().kind.clone() else {
            return Err(Error::invalid(format!(
                "{:?} is a table, not a dense tensor",
                pieces.name()
            )));
        };
        let keys = (0..pieces.spec().kind.fixed_rows().unwrap_or(0)).collect();
        Ok(Self {
            len: shape.iter().product(),
            shape,
            keys,
            pieces,
        })
    }

    /// The tensor's name.
    pub fn name(&self) -> &str {
        self.pieces.name()
    }

    /// The tensor's shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values, which is at least 1.
    pub fn size(&self) -> usize {
        self.len
    }

    /// See [`Table::spec`].
    pub fn spec(&self) -> &TableSpec {
        self.pieces.spec()
    }

    /// See [`Table::with_priority`].
    pub fn with_priority(&self, priority: i32) -> Self {
        Self {
            pieces: self.pieces.with_priority(priority),
            ..self.clone()
        }
    }

    /// Sets the first value. Of all clients' calls the first wins and returns true; the others
    /// return false once that value is on every server.
    pub fn init(&self, values: &[f32]) -> Result<bool> {
        self.check_values(Op::Assign, values)?;
        self.pieces.init_with(|| self.assign(values))
    }

    /// Overwrites the value at once, outside any round. The optimizer state is kept.
    pub fn assign(&self, values: &[f32]) -> Result<()> {
        self.write(Op::Assign, values, true)?.wait()
    }

    /// Reads the value. It includes this client's earlier pushes; if synchronous, their rounds.
    pub fn pull(&self, out: &mut [f32]) -> Result<()> {
        self.check_len(out.len())?;
        let (pulls, count) = self.pulls();
        read_padded(out, self.pieces.dim(), |outs| {
            crate::pull::pull(
                &self.pieces.session,
                &pulls[..count],
                outs,
                self.pieces.priority,
            )
        })
    }

    /// Starts a [`pull`](Self::pull).
    pub fn pull_async(&self) -> Result<PendingTensor> {
        let (pulls, count) = self.pulls();
        let pull =
            crate::pull::pull_async(&self.pieces.session, &pulls[..count], self.pieces.priority)?;
        Ok(PendingTensor {
            pull,
            len: self.len,
            piece_len: self.pieces.dim(),
        })
    }

    /// Takes one optimizer step; see [`Table::push`].
    pub fn push(&self, grad: &[f32]) -> Result<()> {
        self.write(Op::Push, grad, true)?.wait()
    }

    /// Starts a [`push`](Self::push). The gradient is copied before it returns.
    pub fn push_async(&self, grad: &[f32]) -> Result<PendingPush> {
        self.write(Op::Push, grad, false)
    }

    /// Pushes and then pulls, in one round trip.
    pub fn push_pull(&self, grad: &[f32], out: &mut [f32]) -> Result<()> {
        self.check_len(out.len())?;
        let push = self.write(Op::Push, grad, true)?;
        let pulled = self.pull(out);
        push.wait().and(pulled)
    }

    /// See [`Table::flush`].
    pub fn flush(&self) -> Result<()> {
        self.pieces.flush()
    }

    /// See [`Table::is_ready_for_push`].
    pub fn is_ready_for_push(&self) -> Result<bool> {
        self.pieces.is_ready_for_push()
    }

    /// See [`Table::is_ready_for_pull`].
    pub fn is_ready_for_pull(&self) -> Result<bool> {
        self.pieces.is_ready_for_pull()
    }

    /// See [`Table::clear`]. The tensor can then be [initialised](Self::init) again.
    pub fn clear(&self) -> Result<()> {
        self.pieces.clear()
    }

    /// See [`Table::stats`].
    pub fn stats(&self) -> Result<Vec<TableStats>> {
        self.pieces.stats()
    }

    /// See [`Table::optimizer`].
    pub fn optimizer(&self) -> Result<Option<Optimizer>> {
        self.pieces.optimizer()
    }

    /// See [`Table::set_optimizer`].
    pub fn set_optimizer(&self, optimizer: &Optimizer) -> Result<()> {
        self.pieces.set_optimizer(optimizer)
    }

    pub(crate) fn max_gradient(&self) -> Result<f32> {
        self.pieces.max_gradient()
    }

    /// The whole pieces, then the padded one, and how many of the two there are.
    fn pulls(&self) -> ([Pull<'_>; 2], usize) {
        let (whole, padded) = self.keys.split_at(self.len / self.pieces.dim());
        (
            [
                Pull::new(&self.pieces, whole),
                Pull::new(&self.pieces, padded),
            ],
            1 + padded.len(),
        )
    }

    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        if len != self.len {
            return Err(Error::invalid(format!(
                "tensor {:?} has shape {:?}: expected {} values, got {len}",
                self.name(),
                self.shape,
                self.len
            )));
        }
        Ok(())
    }

    pub(crate) fn check_values(&self, op: Op, values: &[f32]) -> Result<()> {
        self.check_len(values.len())?;
        let Some(limit) = self.pieces.limit_for(op, values)? else {
            return Ok(());
        };
        let Some(at) = first_beyond(values, limit) else {
            return Ok(());
        };
        let place = format!("at flat index {at} of tensor {:?}", self.name());
        Err(refusal(values[at], limit, &place).with_keys(vec![at as u64]))
    }

    /// The flags of the request that carries this run of the pieces.
    pub(crate) fn piece_flags(&self, keys: &[u64]) -> u16 {
        let more = if keys.last() == self.keys.last() {
            0
        } else {
            flag::MORE
        };
        more | if keys[0] == 0 { 0 } else { flag::CONTINUED }
    }

    /// Sends `values` a few pieces at a time. If `waits`, the caller drives and buffers are reused
    /// as it goes; otherwise all are queued.
    ///
    /// An interrupt ends the waiting, but the remaining pieces are still queued.
    fn write(&self, op: Op, values: &[f32], waits: bool) -> Result<PendingPush> {
        self.check_values(op, values)?;
        self.pieces.bind()?;
        let Table {
            session,
            state,
            priority,
        } = &self.pieces;
        session.check_call(1)?;
        let _turn =
            crate::order::take_push_turn(session, [state].into_iter().filter(|_| op == Op::Push))?;
        if op == Op::Push {
            crate::push::count_push(session, self.keys.len());
        }
        let (per_call, dim) = (PIECES_A_REQUEST * session.servers(), state.dim);
        let (mut tail, mut earlier) = (Recycled::<Tail>::new(), VecDeque::new());
        let mut interruption = None;
        let cut_short = |error: Error| match error.kind() {
            ErrorKind::Interrupted | ErrorKind::TimedOut | ErrorKind::Disconnected => error
                .context(format_args!(
                    "only a part of tensor {:?} was sent",
                    self.name()
                )),
            _ => error,
        };
        for (keys, mut values) in self
            .keys
            .chunks(per_call)
            .zip(values.chunks(per_call * dim))
        {
            if values.len() < keys.len() * dim {
                tail.0.extend_from_slice(values);
                tail.0.resize(keys.len() * dim, 0.0);
                values = &tail.0;
            }
            let flags = self.piece_flags(keys);
            let mut call =
                crate::push::encode(session, op, &[Push::new(&self.pieces, keys, values)], flags)?;
            call.priority = *priority;
            if flags != 0 {
                call.requests_mut()
                    .iter_mut()
                    .for_each(|request| request.bulk_bytes = request.frame.bytes().len());
            }
            let waits = waits && interruption.is_none();
            let last = if waits {
                session.exchange.begin(call)
            } else {
                session.exchange.launch(call)
            };
            let last = if keys[0] == 0 {
                last?
            } else {
                last.map_err(cut_short)?
            };
            if flags & flag::MORE == 0 {
                return interruption.map_or(Ok(PendingPush { earlier, last }), Err);
            }
            earlier.push_back(last);
            if waits && earlier.len() >= WINDOW {
                match earlier.pop_front().map_or(Ok(()), finish_write) {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {
                        interruption = Some(error)
                    }
                    finished => finished.map_err(cut_short)?,
                }
            }
        }
        unreachable!("a tensor has a last piece")
    }
}

impl fmt::Debug for DenseTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DenseTensor({:?}: {})", self.name(), self.spec())
    }
}

/// A pull of a dense tensor in flight. Dropping it discards the value.
#[derive(Debug)]
#[must_use = "the value arrives only through `wait`"]
pub struct PendingTensor {
    pull: PendingPull,
    len: usize,
    piece_len: usize,
}

impl PendingTensor {
    /// Waits, and writes the value to `out`.
    pub fn wait(self, out: &mut [f32]) -> Result<()> {
        if out.len() != self.len {
            return Err(Error::invalid(format!(
                "expected room for {} values, got {}",
                self.len,
                out.len()
            )));
        }
        read_padded(out, self.piece_len, |outs| self.pull.wait_many(outs))
    }

    /// Waits up to `timeout`, which may be zero, and returns whether the result is there.
    pub fn is_ready_within(&self, timeout: Duration) -> Result<bool> {
        self.pull.is_ready_within(timeout)
    }
}
