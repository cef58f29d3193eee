//! Entry points for property tests and fuzzers. Each takes any bytes, and panics only on a bug.
//!
//! A script for [`engine`] is a run of steps: a byte that says who acts and how, a little-endian
//! `u16` length, and a frame of that length.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire_protocol::limits::MAX_FRAME_BYTES;
use sparsewire_protocol::*;
use sparsewire_store::Pool;
use sparsewire_store::optim::{Init, Optimizer, Schedule};
use zerocopy::IntoBytes;

use crate::{Engine, EngineConfig, Flow, Host, Outbox, Peer, Task, Workspace};

const MEMORY_LIMIT_BYTES: u64 = 2 << 20;
/// The low bits of a step's first byte choose ranks 0 or 1, a client without a rank, or a stranger
/// who has not said hello.
const WHO: u8 = 3;
/// The frame keeps its own sequence number, which is otherwise the client's next.
const OWN_NUMBER: u8 = 0x40;
/// In place of a frame, the client dies, and another joins in its place.
const DIES: u8 = 0xbc;

/// Decodes a frame, and checks that encoding it again loses nothing. Returns whether it is valid.
pub fn frame(bytes: &[u8]) -> bool {
    let mut staged = Frame::default();
    staged.set(bytes);
    let Ok((header, body)) = Header::split(staged.bytes()) else {
        return false;
    };
    match header.op() {
        Err(_) => false,
        Ok(Op::Control) => from_json::<Control>(body).is_ok(),
        Ok(Op::Failed) => from_json::<Error>(body).is_ok(),
        Ok(Op::Waiting) => from_json::<Waiting>(body).is_ok(),
        Ok(Op::Confirm) => body.len() % 16 == 8,
        Ok(op) => Sections::parse(&header, body).is_ok_and(|sections| {
            let again = encode(op, sections);
            assert_eq!(again.bytes().len(), bytes.len());
            let (header, body) = Header::split(again.bytes()).expect("it has a header");
            let decoded = Sections::parse(&header, body).expect("an encoded frame decodes");
            assert_eq!(
                format!("{:?}", Vec::from_iter(decoded)),
                format!("{:?}", Vec::from_iter(sections))
            );
            true
        }),
    }
}

fn encode(op: Op, sections: Sections<'_>) -> Frame {
    let mut frame = Frame::default();
    frame.start(op);
    for section in sections {
        frame.append_section(section.target, section.flags, section.keys, section.bags);
        frame.append_copy(section.values);
        frame.append_copy(section.lr.as_slice());
        if let Some((state_len, state)) = section.state {
            frame.append_copy(&[state_len as u32]);
            frame.append_copy(state);
        }
    }
    frame
}

/// How an engine answered a script.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Requests that succeeded.
    pub done: usize,
    /// Requests that were refused.
    pub failed: usize,
}

/// Checks each reply as it is sent, but leaves the verdict for later: the engine catches panics.
#[derive(Default)]
struct Replies {
    frame: Frame,
    tally: Tally,
    failures: Vec<String>,
    is_malformed: bool,
}

impl Outbox for Replies {
    fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        if !(HEADER_BYTES..=MAX_FRAME_BYTES).contains(&len) {
            return self.is_malformed = true;
        }
        self.frame.set(&[]);
        fill(self.frame.append(len));
        let (header, body) = Header::split(self.frame.bytes()).expect("the length was checked");
        match (header.op(), from_json::<Error>(body), from_json(body)) {
            (Ok(Op::Done), ..) => self.tally.done += 1,
            (Ok(Op::Failed), Ok(error), _) => {
                self.tally.failed += 1;
                self.failures.push(error.to_string());
            }
            (Ok(Op::Waiting), _, Ok::<Waiting, _>(_)) => {}
            _ => self.is_malformed = true,
        }
    }

    fn pass(&mut self, _: &[BorrowedFd<'_>]) -> bool {
        true
    }

    fn is_full(&self) -> bool {
        false
    }
}

#[derive(Default)]
struct Tasks(Mutex<Vec<Task>>);

impl Host for Tasks {
    fn spawn(&self, task: Task) -> io::Result<()> {
        self.0.lock().push(task);
        Ok(())
    }

    fn date_ms(&self) -> u64 {
        0
    }
}

struct Bench {
    engine: Engine,
    tasks: Arc<Tasks>,
    workspace: Workspace,
    peers: [Peer; 4],
    replies: Replies,
    /// The last sequence number, which also serves as the id of a new client.
    seq: u64,
}

impl Bench {
    fn send(&mut self, who: usize, frame: &[u8], keeps_its_number: bool) {
        let mut aligned = Frame::default();
        aligned.set(frame);
        let frame = aligned.bytes_mut();
        self.seq += 1;
        if !keeps_its_number && frame.len() >= HEADER_BYTES {
            // It awaits all earlier replies.
            frame[4..8].copy_from_slice(&u32::MAX.to_le_bytes());
            frame[8..16].copy_from_slice(&self.seq.to_le_bytes());
        }
        if self.peers[who].execute(frame, &mut self.workspace, &mut self.replies) == Flow::Close {
            self.disconnect(who);
        }
        self.settle();
    }

    /// Runs the tasks and retries what is parked, until only other workers are awaited.
    fn settle(&mut self) {
        for steps in 0.. {
            let mut tasks = std::mem::take(&mut *self.tasks.0.lock());
            if tasks.is_empty() {
                break;
            }
            assert!(steps < 1_000_000, "an operation never ends");
            tasks.retain_mut(|task| task.step(Waker::noop()).is_pending());
            self.tasks.0.lock().append(&mut tasks);
        }
        for peer in self.peers.iter_mut().filter(|peer| peer.has_parked()) {
            _ = peer.retry(&mut self.workspace, &mut self.replies, true);
        }
    }

    fn disconnect(&mut self, who: usize) {
        let (now, next) = (
            Instant::now(),
            Peer::new(&self.engine, Waker::noop().clone()),
        );
        std::mem::replace(&mut self.peers[who], next).disconnect(now);
        self.engine.expire(now);
    }

    fn join(&mut self, who: usize) {
        let join = Control::Join {
            run: None,
            follows: false,
            place: Place {
                server: ServerId::FIRST,
                map: ShardMap::fixed(0, 1),
            },
            rank: (who < 2).then_some(Rank(who as u32)),
            workers: None,
        };
        for control in [hello(self.seq), join] {
            self.send(who, &json(&control), false);
        }
    }
}

/// Plays a script to a new engine with little memory, which expects two workers.
pub fn engine(mut script: &[u8]) -> Tally {
    // An error may quote the script.
    let is_quoted = script.windows(8).any(|word| word == b"panicked");
    let config = EngineConfig {
        shards: 2,
        workers: Some(2),
        grace: Duration::ZERO,
        max_clients: 4,
        ..EngineConfig::default()
    };
    let (pool, tasks) = (
        Pool::new(MEMORY_LIMIT_BYTES).expect("there is memory"),
        Arc::new(Tasks::default()),
    );
    let engine = Engine::new(config, pool, tasks.clone(), 0).expect("an engine starts");
    let mut bench = Bench {
        workspace: Workspace::default(),
        peers: [(); 4].map(|()| Peer::new(&engine, Waker::noop().clone())),
        engine,
        tasks,
        replies: Replies::default(),
        seq: 0,
    };
    (0..3).for_each(|who| bench.join(who));
    assert_eq!(std::mem::take(&mut bench.replies.tally).done, 6);
    while let [how, low, high, rest @ ..] = script {
        let len = usize::from(u16::from_le_bytes([*low, *high]));
        let (frame, who) = (&rest[..len.min(rest.len())], usize::from(how & WHO));
        script = &rest[frame.len()..];
        if how & !WHO == DIES {
            bench.disconnect(who);
            bench.join(who);
        } else {
            bench.send(who, frame, how & OWN_NUMBER != 0);
        }
        assert!(!bench.replies.is_malformed, "a reply is malformed");
        for failure in bench.replies.failures.drain(..) {
            assert!(is_quoted || !failure.contains("panicked"), "{failure}");
        }
    }
    (0..4).for_each(|who| bench.disconnect(who));
    bench.settle();
    let stats = bench.engine.stats();
    assert_eq!(stats.clients, 0);
    assert!(stats.allocated_bytes <= MEMORY_LIMIT_BYTES);
    bench.replies.tally
}

fn hello(client: u64) -> Control {
    let (version, job, resume) = (VERSION, None, None);
    Control::Hello {
        version,
        client: ClientId(client),
        job,
        resume,
        shard: None,
    }
}

fn json(control: &Control) -> Vec<u8> {
    [Header::new(Op::Control, 0).as_bytes(), &to_json(control)].concat()
}

/// The id of the table that each sample creates.
fn table() -> TableId {
    Decision::default().id_for("t", ChangeId(1))
}

/// A request with one section, for that table, whose rows have two values.
fn rows(op: Op, flags: u16, keys: &[u64], bags: Option<WireBags<'_>>) -> Vec<u8> {
    let mut frame = Frame::default();
    frame.start(op);
    let round = (op == Op::Push).then(Round::default);
    let target = Target {
        table: table(),
        epoch: ShardMap::FIXED_EPOCH,
        dim: 2,
        element: sparsewire_store::Dtype::Float32,
        round,
    };
    frame.append_section(target, flags, keys, bags);
    if matches!(op, Op::Push | Op::Assign) {
        let count = bags.map_or(keys.len(), |bags| bags.ends.len());
        frame.append_copy(&vec![0.5f32; 2 * count]);
    }
    frame.bytes().to_vec()
}

/// A step of a script: its first byte, and its frame.
pub type Step = (u8, Vec<u8>);

/// Joins steps into a script.
pub fn script(steps: &[Step]) -> Vec<u8> {
    let encode =
        |(how, frame): &Step| [&[*how][..], &(frame.len() as u16).to_le_bytes(), frame].concat();
    steps.iter().flat_map(encode).collect()
}

/// Sessions to start mutating from: each kind of table, in each mode, meets each kind of request.
pub fn samples() -> Vec<Vec<Step>> {
    let (sparse, dim) = (TableKind::Sparse { dim: 2 }, 2);
    let with = |optimizer| TableOptions::new(optimizer).scheduled(true);
    let tables = [
        (
            sparse.clone(),
            with(Optimizer::adagrad(0.1)).init(Init::normal(0.0, 1.0, 7)),
        ),
        (sparse, with(Optimizer::ftrl(0.1)).admit_at(2)),
        (
            TableKind::Bounded { rows: 9, dim },
            with(Optimizer::adam(0.1)).init(Init::uniform(0.0, 1.0, 7)),
        ),
        (
            TableKind::Dense { shape: vec![1, 2] },
            with(Optimizer::rmsprop(0.1)),
        ),
    ];
    let schedules = [
        Schedule::cosine(9, 0.5).warmup(2),
        Schedule::piecewise(&[1, 5], &[1.0, 0.5, 0.25]),
        Schedule::polynomial(9, 0.5, 2.0).cycle(true),
        Schedule::noam(8, 4),
    ];
    let mut samples = Vec::new();
    for ((kind, options), schedule) in tables.into_iter().zip(schedules) {
        for mode in [Mode::Async, Mode::Sync] {
            let spec = TableSpec::new("t", kind.clone(), &options.clone().mode(mode));
            samples.push(sample(spec, schedule.clone()));
        }
    }
    samples
}

fn sample(spec: TableSpec, schedule: Schedule) -> Vec<Step> {
    let (table, name) = (table(), spec.name.clone());
    let keys: &[u64] = if spec.kind.is_dense() {
        &[0, 0]
    } else {
        &[3, 8, 3]
    };
    // Only a tensor's push comes in pieces.
    let (more, continued) = if spec.kind.is_dense() {
        (flag::MORE, flag::CONTINUED)
    } else {
        (0, 0)
    };
    let bags = Some(WireBags {
        ends: &[1, 3],
        rows: &[0, 1, 1],
        weights: Some(&[1.0, 2.0, 3.0]),
    });
    let say = |who, control| (who, json(&control));
    let change = |who, id, change| {
        let (id, decision) = (ChangeId(id), Decision::default());
        vec![
            say(who, Control::Lock { id, lease_ms: 9000 }),
            say(who, Control::Prepare { id, change }),
            say(1, Control::Commit { id, decision }),
        ]
    };
    let confirm = [
        Header::new(Op::Confirm, 0).as_bytes(),
        [1, table.0, 0].as_bytes(),
    ]
    .concat();
    let mut steps = [
        change(0, 1, Change::Create { spec }),
        change(0, 2, Change::SetSchedule { schedule }),
    ]
    .concat();
    steps.extend([
        say(1, Control::Outcome { id: ChangeId(2) }),
        say(
            0,
            Control::Release {
                id: ChangeId(2),
                abort: false,
            },
        ),
        say(0, Control::ClaimInit { table }),
        say(1, Control::ClaimInit { table }),
        (0, rows(Op::Assign, 0, &keys[..1], None)),
        say(0, Control::EndInit { table, done: true }),
        say(0, Control::AdvanceStep { by: 3 }),
        (0, rows(Op::Push, 0, keys, None)),
        (0, rows(Op::Pull, flag::ZEROS, keys, None)),
        say(0, Control::Unapplied { table }),
        (1, rows(Op::Push, 0, keys, bags)),
        (2, rows(Op::Pull, flag::MAX, keys, bags)),
        (1, rows(Op::Push, flag::DISTINCT | more, &keys[..1], None)),
        (
            1,
            rows(Op::Push, flag::DISTINCT | continued, &keys[2..], None),
        ),
        say(0, Control::FinishRounds),
        say(0, Control::Barrier { generation: 0 }),
        say(1, Control::Barrier { generation: 0 }),
        say(
            2,
            Control::Scan {
                table,
                cursor: 0,
                state: true,
            },
        ),
        say(2, Control::SetUpdates { table, updates: 7 }),
        say(2, Control::Describe { table }),
        say(
            1,
            Control::Deadlock {
                table,
                ranks: vec![Rank(0)],
            },
        ),
        say(0, Control::StopWaiting),
        say(2, Control::Map { table, from: 0 }),
    ]);
    steps.extend(change(
        2,
        3,
        Change::SetOptimizer {
            table: Some(table),
            optimizer: Optimizer::sgd(0.5),
        },
    ));
    steps.extend([
        (2, rows(Op::Remove, 0, keys, None)),
        say(
            2,
            Control::Shrink {
                table,
                idle_steps: Some(1),
                min_pushes: Some(2),
            },
        ),
        say(3, hello(99)),
        say(3, Control::Stats { table: Some(table) }),
        say(
            1,
            Control::FailRound {
                table,
                cause: Error::invalid("no"),
            },
        ),
    ]);
    // No such push is staged, which fails a synchronous table.
    steps.push((0, confirm));
    steps.extend(change(2, 4, Change::Clear { table }));
    steps.extend([(DIES | 1, Vec::new()), (0, rows(Op::Push, 0, keys, None))]);
    steps.extend(change(2, 5, Change::Drop { name }));
    steps.push(say(0, Control::Goodbye { withdraw: false }));
    steps
}
