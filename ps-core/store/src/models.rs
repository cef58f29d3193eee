//! Loom models of whole tables: the real server and client code, over memory that loom watches.
//!
//! `RUSTFLAGS="--cfg loom" cargo test -p sparsewire-store --lib loom --target-dir target/loom`
//!
//! They allow one preemption, beside every stale load; `LOOM_MAX_PREEMPTIONS` allows more.
//! In this build a table's third key moves its page to a larger one, and its sixth splits that.

use std::os::fd::AsFd;
use std::sync::Arc;

use loom::thread::{self, JoinHandle};

use crate::{Address, Layout, Pool, PoolView, ReadError, Reservation, Rows};

/// Stands in for shared memory, with one of loom's atomics for each word.
#[allow(unsafe_code)]
pub(crate) mod shadow {
    use std::cell::RefCell;

    use crate::mapping::FRAME_BYTES;
    use crate::sync::{AtomicU32, AtomicU64, Relaxed};

    const BYTES: usize = 3072;

    thread_local! {
        // Loom runs all of a model's threads on one real thread.
        static WORDS: RefCell<(Vec<AtomicU32>, Vec<AtomicU64>)> = RefCell::default();
    }

    pub(crate) fn reset() {
        let narrow = (0..BYTES / 4).map(|_| AtomicU32::new(0)).collect();
        WORDS.set((narrow, (0..BYTES / 8).map(|_| AtomicU64::new(0)).collect()));
    }

    /// Mappings are aligned to frames, so the server's and the client's agree on this.
    fn offset(at: *mut u8) -> usize {
        at.addr() % FRAME_BYTES
    }

    pub(crate) unsafe fn word32<'a>(at: *mut u8) -> &'a AtomicU32 {
        // SAFETY: the words stay in place until the next execution begins.
        unsafe { &*WORDS.with_borrow(|words| &raw const words.0[offset(at) / 4]) }
    }

    pub(crate) unsafe fn word64<'a>(at: *mut u8) -> &'a AtomicU64 {
        // SAFETY: as above.
        unsafe { &*WORDS.with_borrow(|words| &raw const words.1[offset(at) / 8]) }
    }

    fn float<'a>(at: *const f32, i: usize) -> &'a AtomicU32 {
        // SAFETY: this version of it needs nothing of the pointer.
        unsafe { word32(at.wrapping_add(i).cast_mut().cast()) }
    }

    pub(crate) unsafe fn zero(at: *mut u8, len_bytes: usize) {
        (0..len_bytes / 4).for_each(|i| float(at.cast(), i).store(0, Relaxed));
    }

    pub(crate) unsafe fn copy(from: *const f32, out: &mut [f32]) {
        for (i, out) in out.iter_mut().enumerate() {
            *out = f32::from_bits(float(from, i).load(Relaxed));
        }
    }

    pub(crate) unsafe fn lend<R>(
        at: *mut f32,
        len: usize,
        edit: impl FnOnce(&mut [f32]) -> R,
    ) -> R {
        let mut floats = vec![0.0; len];
        // SAFETY: this version of it needs nothing of the pointer.
        unsafe { copy(at, &mut floats) };
        let result = edit(&mut floats);
        for (i, value) in floats.into_iter().enumerate() {
            float(at, i).store(value.to_bits(), Relaxed);
        }
        result
    }
}

const SPARSE: Layout = Layout::sparse(2, 0);
const ARRAY: Layout = Layout::array(2, 2, 0);
const ABSENT: f32 = -1.0;
/// The positions with which one key is read alone, and as a block.
const BOTH_PATHS: [Option<&[u32]>; 2] = [None, Some(&[0])];

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new()
        .stack_size(1 << 15)
        .spawn(work)
        .unwrap()
}

fn model(test: impl Fn(Arc<Pool>, Arc<PoolView>) + Copy + Send + Sync + 'static) {
    let (pool, view) = (Pool::new(1 << 20).unwrap(), Arc::new(PoolView::new()));
    let (segment, fd) = pool.share(0, 1).remove(0);
    view.add(0, segment, fd.as_fd().try_clone_to_owned().unwrap())
        .unwrap();
    // Every execution must find the pool as the last one did: used before, and with a spare header.
    let used = pool.clone();
    loom::model(move || {
        shadow::reset();
        let _second_header = table(&used, ARRAY, &[]);
        table(
            &used,
            Layout {
                array_rows: Some(100),
                ..ARRAY
            },
            &[],
        );
    });

    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(1);
    builder.max_branches = 10_000;
    builder.check(move || {
        shadow::reset();
        let (pool, view) = (pool.clone(), view.clone());
        spawn(move || test(pool, view)).join().unwrap();
    });
}

/// A table in which each of `keys` has a row full of itself.
fn table(pool: &Arc<Pool>, layout: Layout, keys: &[u64]) -> Arc<Rows> {
    let rows = Arc::new(Rows::new(pool, layout, 1).unwrap());
    keys.iter().for_each(|&key| add(&rows, key, key as f32));
    rows
}

fn add(rows: &Rows, key: u64, amount: f32) {
    let mut reservation = Reservation::default();
    rows.reserve(&[key], &mut reservation).unwrap();
    rows.update(&[key], &mut reservation, |_, row| {
        for weight in row.weights {
            *weight = if row.is_new { amount } else { *weight + amount };
        }
    });
}

/// Checks that a read is refused for a good reason, or gives whole rows with allowed values.
fn expect(
    view: &PoolView,
    address: Address,
    cases: &[(u64, &[f32])],
    positions: Option<&[u32]>,
    refusal: ReadError,
) {
    let keys: Vec<u64> = cases.iter().map(|&(key, _)| key).collect();
    let mut out = vec![0.0; 2 * keys.len()];
    let absent = |_, row: &mut [f32]| row.fill(ABSENT);
    let read = match positions {
        Some(positions) => view.read_at(address, 2, &keys, positions, &mut out, absent),
        None => view.read(address, 2, &keys, &mut out, absent),
    };
    match read {
        Err(error) => assert_eq!(error, refusal),
        Ok(()) => {
            for (row, (key, allowed)) in out.chunks(2).zip(cases) {
                assert!(
                    row[0] == row[1] && allowed.contains(&row[0]),
                    "key {key} read as {row:?}"
                );
            }
        }
    }
}

fn value(rows: &Rows, key: u64) -> f32 {
    let mut out = [0.0; 2];
    rows.read(&[key], &mut out, |_, row| row.fill(ABSENT))
        .unwrap();
    assert_eq!(out[0], out[1]);
    out[0]
}

/// Runs `write` beside a mapped read of `cases`. A single key is read both alone and as a block.
fn race(layout: Layout, keys: &'static [u64], write: fn(&Rows), cases: &'static [(u64, &[f32])]) {
    for positions in BOTH_PATHS {
        if positions.is_some() && cases.len() > 1 {
            break;
        }
        model(move |pool, view| {
            let rows = table(&pool, layout, keys);
            let address = rows.address();
            let reader = spawn(move || expect(&view, address, cases, positions, ReadError::Busy));
            write(&rows);
            reader.join().unwrap();
        });
    }
}

#[test]
fn loom_an_update_is_never_seen_torn() {
    for layout in [SPARSE, ARRAY] {
        race(
            layout,
            &[0, 1],
            |rows| add(rows, 1, 1.0),
            &[(1, &[1.0, 2.0])],
        );
        race(
            layout,
            &[0, 1],
            |rows| add(rows, 1, 1.0),
            &[(1, &[1.0, 2.0]), (0, &[0.0])],
        );
    }
}

#[test]
fn loom_a_new_row_is_absent_until_it_is_filled() {
    race(
        SPARSE,
        &[1],
        |rows| add(rows, 2, 2.0),
        &[(2, &[ABSENT, 2.0])],
    );
}

#[test]
fn loom_a_reused_row_is_never_read_under_its_old_key() {
    fn reuse(rows: &Rows) {
        let bytes = rows.bytes();
        rows.remove(&[1]);
        add(rows, 2, 2.0);
        assert_eq!(rows.bytes(), bytes, "the row was not reused");
    }
    race(SPARSE, &[1], reuse, &[(1, &[1.0, ABSENT])]);
}

#[test]
fn loom_moving_a_page_causes_no_false_miss() {
    race(SPARSE, &[1, 2], |rows| add(rows, 3, 3.0), &[(2, &[2.0])]);
}

#[test]
fn loom_a_split_causes_no_false_miss_and_no_wrong_row() {
    const CASES: [(u64, &[f32]); 5] = [
        (1, &[1.0]),
        (2, &[2.0]),
        (3, &[3.0]),
        (4, &[4.0]),
        (5, &[5.0]),
    ];
    for case in CASES.chunks(1) {
        race(SPARSE, &[1, 2, 3, 4, 5], |rows| add(rows, 6, 6.0), case);
    }
}

#[test]
fn loom_a_sweep_causes_no_false_miss_of_a_displaced_key() {
    // All five have the first bucket for their home, so the last two are in the second. Sweeping
    // one of those away moves the other to a slot whose old flag says that it is hidden.
    const KEYS: [u64; 5] = [2, 6, 7, 11, 13];
    for positions in BOTH_PATHS {
        model(move |pool, view| {
            let rows = table(&pool, SPARSE, &KEYS);
            rows.remove(&KEYS[3..4]);
            let (address, case) = (rows.address(), [(KEYS[4], &[KEYS[4] as f32][..])]);
            let reader = spawn(move || expect(&view, address, &case, positions, ReadError::Busy));
            add(&rows, 100, 100.0);
            reader.join().unwrap();
        });
    }
}

#[test]
fn loom_compaction_causes_no_false_miss_and_no_row_of_another_table() {
    // Key 3 is in the page that is merged away, and has the last row.
    model(|pool, view| {
        let rows = table(&pool, SPARSE, &[1, 2, 4, 5, 6, 3]);
        rows.remove(&[1, 2, 4, 5, 6]);
        let (address, bytes) = (rows.address(), rows.bytes());
        let reader = spawn(move || expect(&view, address, &[(3, &[3.0])], None, ReadError::Busy));
        while rows.compact() {}
        assert!(rows.bytes() < bytes);
        let other = table(&pool, SPARSE, &[]);
        add(&other, 3, 7.0);
        reader.join().unwrap();
    });
}

#[test]
fn loom_no_update_is_lost_while_keys_move() {
    model(|pool, _| {
        let rows = table(&pool, SPARSE, &[1, 2]);
        let shared = rows.clone();
        let other = spawn(move || add(&shared, 1, 10.0));
        add(&rows, 3, 3.0);
        add(&rows, 1, 100.0);
        other.join().unwrap();
        assert_eq!([1, 2, 3].map(|key| value(&rows, key)), [111.0, 2.0, 3.0]);
    });
}

#[test]
fn loom_a_reservation_survives_removal_and_sweeping() {
    model(|pool, _| {
        let rows = table(&pool, SPARSE, &[1]);
        let shared = rows.clone();
        let other = spawn(move || add(&shared, 1, 10.0));
        rows.remove(&[1]);
        add(&rows, 2, 2.0);
        other.join().unwrap();
        assert!([ABSENT, 10.0].contains(&value(&rows, 1)));
        assert_eq!(value(&rows, 2), 2.0);
    });
}

#[test]
fn loom_a_read_of_memory_that_another_table_took_is_stale() {
    model(|pool, view| {
        let rows = table(&pool, ARRAY, &[1]);
        let address = rows.address();
        let reader = spawn(move || expect(&view, address, &[(1, &[1.0])], None, ReadError::Stale));
        drop(rows);
        let next = table(&pool, ARRAY, &[]);
        assert_eq!(next.address().offset, address.offset);
        add(&next, 1, 7.0);
        reader.join().unwrap();
    });
}
