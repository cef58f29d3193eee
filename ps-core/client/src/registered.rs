//! Moves a dense tensor between a registered buffer and RDMA servers, with no copy in this process.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sparsewire_transport::{Grant, RegisteredBuffer};
use zerocopy::FromBytes;

use crate::call::{Access, Call};
use crate::recycle::Recycled;
use crate::{DenseTensor, Pull, Table};
use crate::{Error, ErrorKind, Result};
use sparsewire_protocol::{Op, ServerId, array_mut, flag, padded};

/// Pieces that a server writes for one request.
const PIECES_A_REQUEST: usize = 4;

/// Room for one tensor's values, which an RDMA card reads and writes in place. Over other
/// transports it is an ordinary buffer.
///
/// ```no_run
/// # use sparsewire::*;
/// # let client = Client::connect(&ClientConfig::from_env()?)?;
/// let weights = client.dense_tensor("w", &[4096, 4096], &TableOptions::new(Optimizer::sgd(0.1)))?;
/// let mut buffer = weights.registered_buffer()?;
/// buffer.values_mut()?.fill(0.5);
/// weights.push_from(&buffer)?;
/// weights.pull_into(&mut buffer)?;
/// assert_eq!(buffer.values()?[0], -0.05);
/// # Ok::<(), Error>(())
/// ```
pub struct TensorBuffer {
    /// The values, the last piece's padding, and a frame's. Requests in flight share it.
    memory: Arc<RegisteredBuffer>,
    len: usize,
}

impl TensorBuffer {
    /// The values.
    pub fn values(&self) -> Result<&[f32]> {
        Ok(
            <[f32]>::ref_from_bytes(&self.memory.bytes()?[..self.len * 4])
                .expect("it is page-aligned"),
        )
    }

    /// The values. It fails while a push that was interrupted is still being sent from them.
    pub fn values_mut(&mut self) -> Result<&mut [f32]> {
        let bytes = self.len * 4;
        Ok(array_mut(&mut self.exclusive()?.bytes_mut()?[..bytes]))
    }

    fn exclusive(&mut self) -> Result<&mut RegisteredBuffer> {
        Arc::get_mut(&mut self.memory).ok_or_else(|| {
            Error::invalid("the buffer is still being pushed: flush the tensor first")
        })
    }
}

impl fmt::Debug for TensorBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorBuffer({} values)", self.len)
    }
}

impl DenseTensor {
    /// A buffer of zeros for [`push_from`](Self::push_from) and [`pull_into`](Self::pull_into),
    /// pinned once for each RDMA server.
    pub fn registered_buffer(&self) -> Result<TensorBuffer> {
        let memory = RegisteredBuffer::new(self.keys.len() * self.pieces.dim() * 4 + 4)?;
        self.pieces
            .session
            .exchange
            .enter()?
            .for_each_card(|_, channel| Ok(channel.register(&memory)?))?;
        Ok(TensorBuffer {
            memory: Arc::new(memory),
            len: self.size(),
        })
    }

    /// Like [`push`](Self::push). The card reads the gradient from `buffer`.
    pub fn push_from(&self, buffer: &TensorBuffer) -> Result<()> {
        let Table {
            session,
            state,
            priority,
        } = &self.pieces;
        self.check_values(Op::Push, buffer.values()?)?;
        self.pieces.bind()?;
        let turn = crate::order::take_push_turn(session, [state].into_iter())?;
        crate::push::count_push(session, self.keys.len());
        let (mut call, piece_bytes) = (Recycled::<Call>::new(), state.dim * 4);
        (call.access, call.priority) = (Access::Write, *priority);
        call.tables.push(state.clone());
        // Pieces are dealt in rotation, so each run of keys has at most one for each server.
        for keys in self.keys.chunks(session.servers()) {
            for server in session.all() {
                let key = keys
                    .iter()
                    .find(|&&key| state.placement.server_of(key) == server);
                let number = call.add(server, Op::Push);
                let request = &mut call.requests_mut()[number];
                let flags = self.piece_flags(keys) | flag::DISTINCT;
                request.frame.append_section(
                    state.push_target(),
                    flags,
                    key.map_or(&[], std::slice::from_ref),
                    None,
                );
                if let Some(start) = key.map(|&key| key as usize * piece_bytes) {
                    request.attached =
                        Some((buffer.memory.clone(), start..start + padded(piece_bytes)));
                    request.bulk_bytes = piece_bytes;
                }
            }
        }
        call.end_push();
        let ticket = session.exchange.begin(call)?;
        drop(turn);
        super::push::finish_write(ticket)?;
        session
            .exchange
            .enter()?
            .for_each_card(|_, channel| Ok(channel.reclaim(&buffer.memory)?))
    }

    /// Like [`pull`](Self::pull). RDMA servers write into `buffer`, and may do so only during
    /// this call.
    pub fn pull_into(&self, buffer: &mut TensorBuffer) -> Result<()> {
        self.check_len(buffer.len)?;
        self.pieces.bind()?;
        let Table {
            session,
            state,
            priority,
        } = &self.pieces;
        crate::order::settle(
            session,
            [state].into_iter().filter(|table| !table.is_settled()),
            *priority,
        )?;
        let memory = buffer.exclusive()?;
        let mut grants: Vec<Option<Grant>> = (session.all()).map(|_| None).collect();
        let timeout = session
            .exchange
            .config
            .round_timeout
            .max(session.exchange.config.transport.get_timeout());
        // The tokens are good for these connections only, so the lock is held until they are sent.
        let mut turn = session.exchange.enter()?;
        turn.wait(None, true, None, |machine| {
            machine.has_room() && !state.pushing.load(SeqCst)
        })?;
        turn.for_each_card(|server, channel| {
            grants[server] = Some(channel.grant(memory, 0..memory.len(), timeout)?);
            Ok(())
        })?;
        let written = match turn.run(self.ask_to_write(&grants), &mut |_, _| Ok(())) {
            // A grant ends with its connection. The rows are then fetched the ordinary way.
            Err(error) if error.kind() == ErrorKind::Disconnected => vec![false; grants.len()],
            result => result.map(|_| grants.iter().map(Option::is_some).collect())?,
        };
        grants.into_iter().flatten().try_for_each(Grant::revoke)?;

        let pieces = array_mut::<f32>(memory.bytes_mut()?)
            .chunks_exact_mut(state.dim)
            .zip(self.keys.chunks(1));
        let rest = pieces.filter(|(_, key)| !written[state.placement.server_of(key[0])]);
        let (mut outs, pulls): (Vec<_>, Vec<_>) = rest
            .map(|(out, key)| (out, Pull::new(&self.pieces, key)))
            .unzip();
        let batches = pulls
            .chunks(crate::limits::MAX_TABLES)
            .zip(outs.chunks_mut(crate::limits::MAX_TABLES));
        batches
            .into_iter()
            .try_for_each(|(pulls, outs)| crate::pull::pull(session, pulls, outs, *priority))
    }

    /// The call that has each server with a grant write its pieces.
    fn ask_to_write(&self, grants: &[Option<Grant>]) -> Recycled<Call> {
        let Table {
            state, priority, ..
        } = &self.pieces;
        let mut call = Recycled::<Call>::new();
        (call.access, call.priority) = (Access::Read, *priority);
        call.tables.push(state.clone());
        for (server, grant) in ServerId::all(grants.len()).zip(grants) {
            let Some(token) = grant.as_ref().map(Grant::token) else {
                continue;
            };
            let held = self
                .keys
                .iter()
                .copied()
                .filter(|&key| state.placement.server_of(key) == server);
            for keys in held.collect::<Vec<_>>().chunks(PIECES_A_REQUEST) {
                let number = call.add(server, Op::PullInto);
                let request = &mut call.requests_mut()[number];
                request.frame.append_copy(&[token.len() as u64]);
                request.frame.append_copy(token);
                request.frame.append_section(state.target(), 0, keys, None);
                request.bulk_bytes = keys.len() * state.dim * 4;
            }
        }
        call
    }
}
