//! A connection to a server rather than to one of its shards: for the map, statistics, and an operator's
//! commands.

use std::time::{Duration, Instant};

use sparsewire_engine::{Outbox, decode_control, send, send_error};
use sparsewire_protocol::{ClusterMap, Control, Error, Header, Op, Result, Waiting, to_json};

use crate::Node;

/// A client takes a silence of several of these for the server's failure, and asks another for the map.
const BEAT: Duration = Duration::from_millis(400);

pub(crate) struct Visitor {
    node: Node,
    /// The last map that it was sent.
    epoch: u64,
    sent_at: Option<Instant>,
}

pub(crate) fn send_map(outbox: &mut impl Outbox, map: Option<&ClusterMap>) {
    let map = map.cloned().map(Box::new);
    send(outbox, Op::Waiting, 0, &to_json(&Waiting::Map { map }));
}

impl Visitor {
    /// Answers the hello of request `id`.
    pub fn welcome(node: &Node, id: u64, outbox: &mut impl Outbox) -> Self {
        let context = &node.0.context;
        let mut welcome = (context.engine).welcome(context.id().0, context.pool.limit_bytes());
        welcome.is_member = true;
        send(outbox, Op::Done, id, &to_json(&welcome));
        let mut visitor = Self {
            node: node.clone(),
            epoch: 0,
            sent_at: None,
        };
        visitor.send(outbox);
        visitor
    }

    pub fn execute(&mut self, frame: &[u8], outbox: &mut impl Outbox) -> Result<()> {
        let (header, body) = Header::split(frame)?;
        match self.answer(&header, body, outbox.is_read_only()) {
            Ok(reply) => send(outbox, Op::Done, header.id, &reply),
            Err(error) => send_error(outbox, header.id, &error),
        }
        Ok(())
    }

    fn answer(&self, header: &Header, body: &[u8], is_read_only: bool) -> Result<Vec<u8>> {
        let no_shard = || Error::protocol("the connection's hello named no shard");
        if header.op()? != Op::Control {
            return Err(no_shard());
        }
        Ok(match decode_control(body)? {
            control if is_read_only && !control.is_read_only() => return Err(Error::read_only()),
            Control::Goodbye { .. } => Vec::new(),
            Control::Stats { table: None } => to_json(&self.node.stats()),
            Control::Drain => to_json(&self.node.drain()?),
            Control::Forget { address } => to_json(&self.node.forget(&address)?),
            Control::Verify { id } => to_json(&self.node.verify(id)),
            _ => return Err(no_shard()),
        })
    }

    /// Sends the map if it is new, or else a sign of life now and then.
    pub fn send(&mut self, outbox: &mut impl Outbox) {
        let context = &self.node.0.context;
        let (map, now) = (
            context.map().filter(|map| map.epoch > self.epoch),
            context.now(),
        );
        // A server that would not hear of the next map must not keep its clients from asking another.
        let times = [&context.counts.heard_us, &context.counts.kept_us];
        let is_in_touch = !times.iter().all(|time| context.is_stale(time, now));
        let is_due =
            map.is_some() || (is_in_touch && self.sent_at.is_none_or(|at| now - at >= BEAT));
        if is_due && !outbox.is_full() {
            send_map(outbox, map.as_deref());
            (self.epoch, self.sent_at) = (map.map_or(self.epoch, |map| map.epoch), Some(now));
        }
    }
}
