//! `ping` and `stream`, both ends.
//!
//! A client sends a [`Plan`], and then messages of the planned size. A message of any other size is
//! the next plan.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sparsewire_transport::{Channel, ErrorKind, connect};

use super::Test;
use super::measure::{Meter, Operation};
use super::peer::Peer;
use super::report::Report;
use crate::cli::bench::Args;

/// By default a stream is acknowledged after this many bytes or messages, whichever comes first.
const BURST_BYTES: usize = 4 << 20;
const BURST_MESSAGES: usize = 1024;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Plan {
    size: usize,
    /// Each message comes back. Otherwise each burst is answered with the count so far.
    echo: bool,
    burst: u64,
    check: bool,
}

/// A message of the plan: its number in the first 8 bytes, or as many as it has, then a pattern.
struct Payload(Vec<u8>);

impl Payload {
    fn new(size: usize) -> Self {
        Self((0..size).map(|at| (at % 251) as u8).collect())
    }

    #[inline]
    fn numbered(&mut self, number: u64) -> &[u8] {
        match self.0.first_chunk_mut() {
            Some(head) => *head = number.to_le_bytes(),
            None => self
                .0
                .iter_mut()
                .zip(number.to_le_bytes())
                .for_each(|(to, byte)| *to = byte),
        }
        &self.0
    }

    #[inline]
    fn check(&self, message: &[u8], number: u64, every_byte: bool) -> Result<()> {
        let is_right = message.len() == self.0.len()
            && match message.split_first_chunk() {
                Some((head, rest)) => {
                    *head == number.to_le_bytes() && (!every_byte || *rest == self.0[8..])
                }
                None => number.to_le_bytes().starts_with(message),
            };
        ensure!(is_right, "message {number} arrived damaged or out of order");
        Ok(())
    }
}

/// The measuring end of one channel.
struct Sender<'a> {
    channel: &'a mut Channel,
    plan: Plan,
    payload: Payload,
    /// Where an echo that was read in place is copied, as a user of other libraries would get it.
    landing: Vec<u8>,
    sent: u64,
    answered: u64,
}

impl<'a> Sender<'a> {
    fn begin(channel: &'a mut Channel, plan: Plan, last_size: Option<usize>) -> Result<Self> {
        let mut text = serde_json::to_vec(&plan)?;
        if last_size == Some(text.len()) {
            text.push(b' ');
        }
        channel.send(&text)?;
        let peer = channel.peer().to_owned();
        ensure!(
            channel.recv().is_ok_and(|reply| *reply == *text),
            "{peer} does not answer as a peer of ping or stream: start it with `sparsewire bench ping --listen`"
        );
        let (payload, landing) = (Payload::new(plan.size), Vec::new());
        Ok(Self {
            channel,
            plan,
            payload,
            landing,
            sent: 0,
            answered: 0,
        })
    }

    #[inline]
    fn send(&mut self) -> Result<()> {
        self.sent += 1;
        Ok(self.channel.send(self.payload.numbered(self.sent))?)
    }

    #[inline]
    fn take_echo(&mut self) -> Result<()> {
        self.answered += 1;
        let copy = self.plan.check || self.plan.size <= self.channel.max_in_place_bytes();
        let message = self.channel.recv()?;
        if copy {
            self.landing.clear();
            self.landing.extend_from_slice(&message);
        }
        self.payload.check(&message, self.answered, false)
    }
}

impl Operation for Sender<'_> {
    #[inline]
    fn start(&mut self) -> Result<()> {
        for _ in 1..self.plan.burst {
            self.send()?;
            if self.plan.echo {
                self.take_echo()?;
            }
        }
        self.send()
    }

    #[inline]
    fn finish(&mut self) -> Result<()> {
        if self.plan.echo {
            return self.take_echo();
        }
        self.answered += self.plan.burst;
        let is_right = *self.channel.recv()? == self.answered.to_le_bytes();
        ensure!(
            is_right,
            "the peer did not count {} messages",
            self.answered
        );
        Ok(())
    }

    #[inline]
    fn verify(&mut self) -> Result<()> {
        if self.plan.echo && self.plan.check {
            self.payload.check(&self.landing, self.answered, true)?;
        }
        Ok(())
    }
}

/// The peer's end of one channel. It returns when the client has closed it.
pub(super) fn serve(mut channel: Channel) -> Result<()> {
    let in_place_bytes = channel.max_in_place_bytes();
    let mut current: Option<(Plan, Payload)> = None;
    let (mut landing, mut received, mut unanswered) = (Vec::new(), 0u64, 0);
    loop {
        let message = match channel.recv_timeout(None) {
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            message => message?,
        };
        let planned = current
            .as_ref()
            .filter(|(plan, _)| plan.size == message.len());
        // A message that came in fragments has been copied to private memory already.
        if planned.is_none_or(|(plan, _)| plan.echo || plan.size <= in_place_bytes) {
            landing.clear();
            landing.extend_from_slice(&message);
        }
        let Some((plan, payload)) = planned else {
            drop(message);
            let plan: Plan = serde_json::from_slice(&landing)
                .ok()
                .filter(|plan: &Plan| plan.size <= channel.max_message_bytes())
                .context("the client is not running ping or stream; for tables, listen with `sparsewire bench pull`")?;
            (current, received, unanswered) = (Some((plan, Payload::new(plan.size))), 0, 0);
            channel.send(&landing)?;
            continue;
        };
        if plan.echo {
            drop(message);
            channel.send(&landing)?;
            continue;
        }
        received += 1;
        payload.check(&message, received, plan.check)?;
        drop(message);
        unanswered += 1;
        if unanswered == plan.burst {
            unanswered = 0;
            channel.send(&received.to_le_bytes())?;
        }
    }
}

pub(super) fn run(args: &Args, peer: &Peer, report: &mut Report<'_>) -> Result<()> {
    let config = args.config()?;
    let channels = (0..args.clients).map(|_| connect(peer.address(), &config));
    let mut channels = channels.collect::<Result<Vec<_>, _>>()?;
    let transport = channels[0].transport().to_owned();
    let echo = args.test == Test::Ping;
    let mut last_size = None;
    for size in args.amounts() {
        let usual_burst = if echo {
            1
        } else {
            (BURST_BYTES / size.max(1)).clamp(1, BURST_MESSAGES)
        };
        let burst = args
            .burst
            .map_or(usual_burst as u64, u64::from)
            .min(args.iters.unwrap_or(u64::MAX));
        let plan = Plan {
            size,
            echo,
            burst,
            check: args.check,
        };
        let senders = channels
            .iter_mut()
            .map(|channel| Sender::begin(channel, plan, last_size));
        let mut senders = senders.collect::<Result<Vec<_>>>()?;
        last_size = Some(size);

        let meter = Meter { args, peer, burst };
        meter.warm_up(&mut senders)?;
        let mut measured = meter.run(&mut senders, meter.limit())?;
        if echo {
            measured
                .samples_ns
                .iter_mut()
                .flatten()
                .for_each(|ns| *ns /= burst);
        }
        let details = json!({ "size": size, "burst": burst });
        report.line(&transport, size, burst, &measured, details)?;
    }
    Ok(channels.into_iter().try_for_each(Channel::close)?)
}

#[cfg(test)]
mod tests {
    use super::Payload;

    #[test]
    fn a_wrong_number_length_or_byte_is_noticed() {
        for size in [1, 7, 8, 9, 300] {
            let mut payload = Payload::new(size);
            let mut message = payload.numbered(5).to_vec();
            payload.check(&message, 5, true).unwrap();
            assert!(payload.check(&message, 6, false).is_err());
            assert!(payload.check(&message[1..], 5, false).is_err());
            message[size - 1] ^= 1;
            assert!(payload.check(&message, 5, true).is_err());
        }
    }
}
