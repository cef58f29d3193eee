//! Tests of the simulated card itself: each breaks a rule on purpose, and is caught.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::calls::place;
use super::queue_pair::post_send;
use super::{Card, Fabric, PortSpec, Rule};
use crate::rdma::verbs::sys::*;
use crate::rdma::verbs::*;

const RING_BYTES: usize = 4096;
const DEPTH: u32 = 16;

/// One end of a connection, made by hand.
struct End {
    pair: QueuePair,
    ring: Ring,
    queue: Arc<CompletionQueue>,
    domain: Arc<Domain>,
    port: PortSpec,
}

fn device(fabric: &Fabric, card: Card) -> Arc<Device> {
    fabric.host(&[card], &[]).host().devices[0]
        .opened
        .as_ref()
        .unwrap()
        .clone()
}

impl End {
    fn new(fabric: &Fabric, port: PortSpec, entries: u32) -> Self {
        let device = device(
            fabric,
            Card {
                max_inline: 48,
                ..Card::new("sim0", [port.clone()])
            },
        );
        let domain = Domain::new(&device).unwrap();
        let queue = Arc::new(CompletionQueue::new(&device, entries).unwrap());
        let pair = QueuePair::new(&domain, &queue, DEPTH).unwrap();
        pair.bind(1, 0).unwrap();
        Self {
            pair,
            ring: Ring::new(&domain, RING_BYTES, Access::Receive).unwrap(),
            queue,
            domain,
            port,
        }
    }

    fn path_to(&self, peer: &Self) -> Path {
        Path {
            port: 1,
            mtu_bytes: 128 << self.port.mtu.min(peer.port.mtu),
            peer_lid: peer.port.lid,
            global: self
                .port
                .is_ethernet
                .then(|| (self.port.gids[0].0, peer.port.gids[0].1)),
            service_level: 0,
            traffic_class: 0,
            timeout: 18,
            peer_queue_pair: peer.pair.number,
            peer_sequence: 0,
            own_sequence: 0,
        }
    }

    fn write_to(
        &self,
        target: &Region,
        len: usize,
        immediate: Option<u32>,
        signalled: bool,
    ) -> std::io::Result<()> {
        let source = Source {
            region: self.ring.region(),
            offset: 0,
            len,
        };
        let (remote_address, remote_key) = (target.address(), target.remote_key);
        self.pair.post(&Write {
            id: 7,
            source,
            remote_address,
            remote_key,
            immediate,
            signalled,
        })
    }

    fn poll(&self) -> Vec<Completion> {
        let mut batch = [Completion::default(); 64];
        let count = self.queue.poll(&mut batch).unwrap();
        batch[..count].to_vec()
    }
}

fn connected(fabric: &Fabric) -> (End, End) {
    let [a, b] = [1, 2].map(|lid| End::new(fabric, PortSpec::infiniband(lid), 2 * DEPTH));
    a.pair.connect(&a.path_to(&b), Instant::now()).unwrap();
    b.pair.connect(&b.path_to(&a), Instant::now()).unwrap();
    (a, b)
}

#[track_caller]
fn assert_caught(rule: Rule, misdeed: impl FnOnce(&Fabric)) {
    let fabric = Fabric::manual(1);
    misdeed(&fabric);
    let broken = fabric.take_broken();
    assert!(
        !broken.is_empty() && broken.iter().all(|(other, _)| *other == rule),
        "{broken:?}"
    );
}

#[test]
fn a_wrong_path_is_caught() {
    let roce = |host| PortSpec::roce(&[(3, &format!("192.0.2.{host}"), 2)]);
    let ib = PortSpec::infiniband;
    type Spoil = fn(&mut Path);
    let cases: [(Rule, PortSpec, PortSpec, Spoil); 7] = [
        (Rule::Addressing, roce(1), roce(2), |path| {
            path.global = None
        }),
        (Rule::Addressing, ib(1), ib(2), |path| path.peer_lid = 0),
        (
            Rule::Addressing,
            ib(1),
            PortSpec {
                needs_grh: true,
                ..ib(2)
            },
            |_| (),
        ),
        (Rule::Addressing, roce(1), ib(2), |_| ()),
        (Rule::GidIndex, roce(1), roce(2), |path| {
            path.global.as_mut().unwrap().0 = 0
        }),
        (
            Rule::GidIndex,
            PortSpec {
                foreign_gids: vec![3],
                ..roce(1)
            },
            roce(2),
            |_| (),
        ),
        (
            Rule::PathMtu,
            ib(1),
            PortSpec {
                mtu: IBV_MTU_1024,
                ..ib(2)
            },
            |path| path.mtu_bytes = 4096,
        ),
    ];
    for (rule, here, there, spoil) in cases {
        assert_caught(rule, |fabric| {
            let (a, b) = (End::new(fabric, here, 32), End::new(fabric, there, 32));
            let mut path = a.path_to(&b);
            spoil(&mut path);
            assert!(a.pair.connect(&path, Instant::now()).is_err());
        });
    }
}

#[test]
fn a_dead_port_and_queues_beyond_the_limits_are_caught() {
    let down = PortSpec {
        state: IBV_PORT_DOWN,
        ..PortSpec::infiniband(1)
    };
    let card = Card {
        max_qp_wr: 16,
        max_cqe: 64,
        ..Card::new("sim0", [down])
    };
    let make = |fabric: &Fabric, entries, depth| {
        let device = device(fabric, card.clone());
        let queue = Arc::new(CompletionQueue::new(&device, entries)?);
        QueuePair::new(&Domain::new(&device)?, &queue, depth)
    };
    assert_caught(Rule::ActivePort, |fabric| {
        assert!(make(fabric, 64, 16).unwrap().bind(1, 0).is_err())
    });
    assert_caught(Rule::DeviceLimits, |fabric| {
        assert!(make(fabric, 65, 16).is_err())
    });
    assert_caught(Rule::DeviceLimits, |fabric| {
        assert!(make(fabric, 64, 17).is_err())
    });
}

#[test]
fn a_write_without_a_receive_is_caught() {
    assert_caught(Rule::ReceiveReady, |fabric| {
        let (a, b) = connected(fabric);
        a.write_to(b.ring.region(), 8, Some(0), false).unwrap();
        fabric.settle();
        assert!(a.poll()[0].failure().contains("IBV_WC_RNR_RETRY_EXC_ERR"));
    });
}

#[test]
fn send_slots_come_free_only_by_polling() {
    assert_caught(Rule::SendSlots, |fabric| {
        let (a, b) = connected(fabric);
        let write = || a.write_to(b.ring.region(), 8, None, true);
        (0..DEPTH).for_each(|_| write().unwrap());
        fabric.settle();
        assert!(write().is_err());
        assert_eq!(a.poll().len(), DEPTH as usize);
        write().unwrap();
    });
    assert_caught(Rule::SendSlots, |fabric| {
        let (a, b) = connected(fabric);
        (0..DEPTH / 2).for_each(|_| a.write_to(b.ring.region(), 8, None, false).unwrap());
    });
}

#[test]
fn neither_the_last_byte_nor_the_send_completion_shows_that_a_write_has_landed() {
    let (mut last_byte_lied, mut completion_lied) = (false, false);
    for seed in 0..40 {
        let fabric = Fabric::manual(seed);
        let (mut a, b) = connected(&fabric);
        a.ring.bytes_mut(0, RING_BYTES).fill(1);
        b.pair.post_receives(0, 1).unwrap();
        a.write_to(b.ring.region(), RING_BYTES, Some(0x0102_0304), true)
            .unwrap();
        while b.ring.bytes(0, RING_BYTES).contains(&0) {
            last_byte_lied |= b.ring.bytes(RING_BYTES - 1, 1) == [1];
            completion_lied |= fabric.counts().send_completions == 1;
            assert!(fabric.step());
        }
        fabric.settle();
        assert_eq!(
            b.poll()[0].arrival(),
            Some((0x0102_0304, RING_BYTES as u32))
        );
        assert_eq!(fabric.counts().last_immediate, [1, 2, 3, 4]);
    }
    assert!(last_byte_lied && completion_lied);
}

#[test]
fn touching_a_buffer_before_its_completion_is_caught() {
    assert_caught(Rule::BufferReuse, |fabric| {
        let (mut a, b) = connected(fabric);
        a.write_to(b.ring.region(), 1000, None, true).unwrap();
        a.ring.bytes_mut(500, 1)[0] = 1;
        fabric.settle();
        a.poll();
    });
    assert_caught(Rule::BufferReuse, |fabric| {
        let (a, b) = connected(fabric);
        a.write_to(b.ring.region(), 1000, None, true).unwrap();
        drop(a.ring);
    });
}

#[test]
fn too_much_inline_data_and_an_empty_entry_are_caught() {
    assert_caught(Rule::InlineLimit, |fabric| {
        let (mut a, b) = connected(fabric);
        assert_eq!(a.pair.inline_bytes, 48);
        a.pair.inline_bytes = 220;
        assert!(a.write_to(b.ring.region(), 49, None, true).is_err());
    });
    assert_caught(Rule::EmptyEntry, |fabric| {
        let (a, _b) = connected(fabric);
        let mut entry = ibv_sge {
            addr: 0,
            length: 0,
            lkey: 0,
        };
        let mut request = ibv_send_wr {
            sg_list: &raw mut entry,
            num_sge: 1,
            ..zeroed()
        };
        assert_ne!(post_send(raw_pair(fabric, &a), &mut request, null_mut()), 0);
    });
}

fn raw_pair(fabric: &Fabric, end: &End) -> *mut ibv_qp {
    std::ptr::with_exposed_provenance_mut(fabric.shared.enter().pair(end.pair.number).address)
}

#[test]
fn an_overrun_is_caught_and_shows_only_as_an_event() {
    assert_caught(Rule::CompletionOverrun, |fabric| {
        let a = End::new(fabric, PortSpec::infiniband(1), 4);
        a.pair.post_receives(0, 5).unwrap();
        fabric
            .shared
            .enter()
            .fail(a.pair.number, IBV_WC_WR_FLUSH_ERR);
        assert!(a.poll().is_empty());
        assert_eq!(a.queue.take_faults(), [(None, "IBV_EVENT_CQ_ERR")]);
    });
}

#[test]
fn a_write_outside_the_peers_own_regions_fails_both_ends() {
    let fabric = Fabric::manual(1);
    let (a, b) = connected(&fabric);
    let another_peers =
        Ring::new(&Domain::new(&b.domain.device).unwrap(), 64, Access::Receive).unwrap();
    a.write_to(another_peers.region(), 8, None, false).unwrap();
    fabric.settle();
    assert!(a.poll()[0].failure().contains("IBV_WC_REM_ACCESS_ERR"));
    assert_eq!(
        b.queue.take_faults(),
        [(Some(b.pair.number), "IBV_EVENT_QP_ACCESS_ERR")]
    );
}

#[test]
fn loose_access_rights_are_caught() {
    assert_caught(Rule::Access, |fabric| {
        let (a, _b) = connected(fabric);
        QueuePair::new(&a.domain, &a.queue, DEPTH).unwrap();
    });
    assert_caught(Rule::Access, |fabric| {
        let (a, _b) = connected(fabric);
        let calls = super::calls::install(fabric.shared, &[], fabric.sysfs.path());
        let (domain, access) = (
            place(raw_pair(fabric, &a)).pd,
            IBV_ACCESS_REMOTE_WRITE as i32,
        );
        // SAFETY: the domain is alive, and the call is refused.
        let region = unsafe { (calls.ibv_reg_mr)(domain, [0u8; 8].as_mut_ptr().cast(), 8, access) };
        assert!(region.is_null());
    });
}

#[test]
fn arming_late_wakes_nobody_and_an_unacknowledged_event_is_caught() {
    assert_caught(Rule::UnacknowledgedEvent, |fabric| {
        let (a, b) = connected(fabric);
        let is_woken = || {
            let soon = Instant::now() + Duration::from_millis(20);
            crate::sys::wait_for(a.queue.wake_fd(), PollFlags::IN, soon).unwrap()
        };
        a.write_to(b.ring.region(), 8, None, true).unwrap();
        fabric.settle();
        a.queue.arm().unwrap();
        assert!(!is_woken());
        a.write_to(b.ring.region(), 8, None, true).unwrap();
        fabric.settle();
        let calls = super::calls::install(fabric.shared, &[], fabric.sysfs.path());
        let channel = place(place(raw_pair(fabric, &a)).send_cq).channel;
        // SAFETY: the channel is alive.
        let code = unsafe { (calls.ibv_get_cq_event)(channel, &mut null_mut(), &mut null_mut()) };
        assert_eq!(code, 0);
    });
}

#[test]
fn destroying_in_the_wrong_order_is_caught() {
    for which in 0..4 {
        assert_caught(Rule::DestroyOrder, |fabric| {
            let (a, _b) = connected(fabric);
            let calls = super::calls::install(fabric.shared, &[], fabric.sysfs.path());
            let pair = place(raw_pair(fabric, &a));
            // SAFETY: the objects are alive, and each call is refused.
            let code = unsafe {
                match which {
                    0 => (calls.ibv_destroy_cq)(pair.send_cq),
                    1 => (calls.ibv_destroy_comp_channel)((*pair.send_cq).channel),
                    2 => (calls.ibv_dealloc_pd)(pair.pd),
                    _ => (calls.ibv_close_device)((*pair.pd).context),
                }
            };
            assert_eq!(code, libc::EBUSY);
        });
    }
}
