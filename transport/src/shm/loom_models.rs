//! Model checks of the ring and of sleeping and waking. Run them with
//! `RUSTFLAGS="--cfg loom" cargo test -p sparsewire-transport --lib loom --target-dir target/loom`.

use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::ring::{CONTROL_BYTES, Layout, Reader, Words, Writer};
use crate::backend::Armed;

const RING: Layout = Layout {
    control: 0,
    data: CONTROL_BYTES,
    capacity: 512,
};
/// Records of one cell and of two lines.
const SHORT: usize = 8;
const LONG: usize = 120;

/// A doorbell. Loom reports a deadlock if a thread waits for a ring that never comes.
#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

impl Bell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut has_rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *has_rung) {
            has_rung = self.1.wait(has_rung).unwrap();
        }
    }
}

struct Memory {
    words: Vec<AtomicU64>,
    /// One value a cell. They are not atomic, so loom reports any race on a payload.
    payloads: Vec<UnsafeCell<usize>>,
    data_bell: Bell,
    room_bell: Bell,
    /// Rung when the writer has finished. It stands for the time after a provisional sleep.
    timer: Bell,
}

impl Memory {
    fn new() -> Arc<Self> {
        let bytes = RING.data + RING.capacity as usize;
        Arc::new(Self {
            words: (0..bytes / 8).map(|_| AtomicU64::new(0)).collect(),
            payloads: (0..bytes / 16).map(|_| UnsafeCell::new(0)).collect(),
            data_bell: Bell::default(),
            room_bell: Bell::default(),
            timer: Bell::default(),
        })
    }

    fn cells(&self, offset: usize, len: usize) -> &[UnsafeCell<usize>] {
        &self.payloads[offset / 16..=(offset + len - 1) / 16]
    }

    /// Sends as a blocking call does: try, arm, try again, sleep.
    #[allow(unsafe_code)]
    fn send(&self, writer: &mut Writer, len: usize, value: usize) {
        let offset = loop {
            if let Some(offset) = writer.reserve(self, len).unwrap() {
                break offset;
            }
            writer.arm(self);
            if writer.reserve(self, len).unwrap().is_none() {
                self.room_bell.wait();
                writer.disarm(self);
            }
        };
        for cell in self.cells(offset, len) {
            // SAFETY: loom checks that nobody else is using the cell.
            cell.with_mut(|payload| unsafe { *payload = value });
        }
        writer.commit(self, len, 0);
        if writer.must_wake_reader(self) {
            self.data_bell.ring();
        }
    }

    #[allow(unsafe_code)]
    fn expect(&self, reader: &mut Reader, len: usize, value: usize) {
        let slot = loop {
            if let Some(slot) = reader.peek(self).unwrap() {
                break slot;
            }
            let armed = reader.arm(self);
            if reader.peek(self).unwrap().is_none() {
                match armed {
                    Armed::Surely => self.data_bell.wait(),
                    Armed::Provisionally => self.timer.wait(),
                }
                reader.disarm(self);
            }
        };
        assert_eq!(slot.len, len);
        for cell in self.cells(slot.offset, len) {
            // SAFETY: loom checks that nobody is writing the cell.
            assert_eq!(cell.with(|payload| unsafe { *payload }), value);
        }
        if reader.release(self) {
            self.room_bell.ring();
        }
    }
}

impl Words for Memory {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words[offset / 8].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words[offset / 8].store(value, order);
    }

    fn take(&self, offset: usize) -> u64 {
        self.words[offset / 8].swap(0, Ordering::Relaxed)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

/// Sends the first `ahead` of `lens` alone, and the rest while a reader takes them all.
fn check(lens: &'static [usize], ahead: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let (memory, mut writer, mut reader) =
            (Memory::new(), Writer::new(RING), Reader::new(RING));
        let records = || lens.iter().copied().zip(1..);
        records()
            .take(ahead)
            .for_each(|(len, value)| memory.send(&mut writer, len, value));
        let theirs = memory.clone();
        let sender = thread::spawn(move || {
            records()
                .skip(ahead)
                .for_each(|(len, value)| theirs.send(&mut writer, len, value));
            theirs.timer.ring();
        });
        records().for_each(|(len, value)| memory.expect(&mut reader, len, value));
        sender.join().unwrap();
        assert!(reader.peek(&*memory).unwrap().is_none());
    });
}

#[test]
fn a_sleeping_reader_is_always_woken() {
    check(&[SHORT], 0);
}

#[test]
fn no_wake_up_is_lost_when_the_writer_stops_or_resumes_fencing() {
    check(&[SHORT; 3], 0);
    check(&[SHORT; 4], 2);
}

#[test]
fn a_writer_that_waits_for_room_is_woken_and_reuses_only_released_lines() {
    check(&[LONG, LONG, LONG, LONG, SHORT], 3);
}

#[test]
fn a_record_after_a_skip_is_seen_whole() {
    check(&[SHORT, LONG, LONG, LONG, LONG], 4);
}
