//! The memory of removed rows goes to other tables, and a packed table's index is small.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use sparsewire_store::{Buffer, Dtype, Layout, Pool, ReadError, Reservation, Rows, Sharding};

use crate::support::*;

#[test]
fn a_table_keeps_little_more_than_its_remaining_rows_need() {
    let pool = pool();
    for dtype in [Dtype::Float32, Dtype::BFloat16] {
        let layout = Layout {
            dtype,
            ..Layout::sparse(16, 16)
        };
        let (rows, small) = (
            Rows::new(&pool, layout, 1).unwrap(),
            Rows::new(&pool, layout, 1).unwrap(),
        );
        let kept = Vec::from_iter((0..200_000).step_by(20));
        increment(&small, &kept, &mut Reservation::default());
        for _ in 0..3 {
            increment(&rows, &range(0..200_000), &mut Reservation::default());
            retain(&rows, |key, _| key % 20 == 0);
            while rows.compact() {}
            assert!(
                rows.bytes() < 2 * small.bytes(),
                "{} for {}",
                rows.bytes(),
                small.bytes()
            );
        }
        assert!(read(&rows, &kept).iter().all(|&value| value == 3.0));
        retain(&rows, |_, _| false);
        while rows.compact() {}
        assert!(rows.bytes() < 16 << 10, "{}", rows.bytes());
    }
}

#[test]
fn a_full_pool_takes_back_what_removed_rows_have_left() {
    let pool = Pool::new(16 * MIB).unwrap();
    let (old, new) = (sparse(&pool, 16, 0), sparse(&pool, 3, 0));
    let count = (0..)
        .take_while(|&at| fill(&old, &range(at * 100..at * 100 + 100)).is_ok())
        .count() as u64
        * 100;
    assert!(fill(&new, &range(0..100_000)).is_err());
    retain(&old, |key, _| key % 4 == 0);
    fill(&new, &range(0..100_000)).unwrap();
    retain(&new, |_, _| false);
    let _array = array(&pool, 16, 0, 100_000);
    assert_tagged(&old, &Vec::from_iter((0..count).step_by(4)));
}

#[test]
fn a_buffer_takes_the_shared_memory_that_a_table_has_left() {
    let pool = Pool::new(16 * MIB).unwrap();
    drop(array(&pool, 256, 0, 14_000));
    let (mut buffer, used_bytes) = (Buffer::<u64>::default(), pool.used_bytes());
    for piece in range(0..500_000).chunks(10_000) {
        buffer
            .append(&pool, piece.len())
            .unwrap()
            .copy_from_slice(piece);
    }
    assert!(buffer.iter().copied().eq(0..500_000));
    assert!(buffer.append(&pool, 2 << 20).is_err());
    assert_eq!(pool.used_bytes(), used_bytes);
}

#[test]
fn a_row_of_64_halves_with_one_float_of_state_takes_at_most_160_bytes() {
    let layout = Layout {
        dtype: Dtype::BFloat16,
        ..Layout::sparse(64, 1)
    };
    let rows = Rows::new(&pool(), layout, 1).unwrap();
    for keys in range(0..1_500_000).chunks(5000) {
        fill(&rows, keys).unwrap();
    }
    // The last chunk is not full yet.
    assert!(
        rows.bytes() - MIB / 2 <= 160 * rows.len(),
        "{}",
        rows.bytes()
    );
}

#[test]
fn readers_and_writers_never_notice_rows_and_pages_that_move_and_are_reused() {
    let (pool, is_over) = (pool(), AtomicBool::new(false));
    let rows = Rows::sharded(&pool, Layout::sparse(4, 1), 1, Sharding::new(1, 2)).unwrap();
    let of_shard = |shard, keys| {
        Vec::from_iter(
            range(keys)
                .into_iter()
                .filter(|&key| rows.shard_of(key) == shard),
        )
    };
    let (stable, counted) = (of_shard(0, 0..2000), of_shard(1, 0..2000));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let (mut rounds, mut reservation) = (0.0, Reservation::default());
            while !is_over.load(SeqCst) {
                increment(&rows, &counted, &mut reservation);
                rounds += 1.0;
            }
            rounds
        });
        // The stable rows come last, so that they move.
        fill(&rows, &of_shard(0, 10_000..50_000)).unwrap();
        fill(&rows, &stable).unwrap();
        scope.spawn(|| {
            let (view, expected) = (
                view_of(&pool),
                Vec::from_iter(stable.iter().map(|&key| tag(key))),
            );
            while !is_over.load(SeqCst) {
                match read_mapped(&view, &rows, &stable) {
                    Err(ReadError::Unmapped) => catch_up(&view, &pool),
                    Err(ReadError::Busy) => {}
                    read => assert!(read.unwrap() == expected),
                }
                assert!(read(&rows, &stable) == expected);
            }
        });
        let churn = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..25 {
                (0..2).for_each(|shard| fill(&rows, &of_shard(shard, 10_000..50_000)).unwrap());
                retain(&rows, |key, _| key < 2000);
                while rows.compact() {}
                // It has the same keys and seed, and gets the pages.
                increment(
                    &sparse(&pool, 4, 1),
                    &range(0..20_000),
                    &mut Reservation::default(),
                );
            }
        }));
        is_over.store(true, SeqCst);
        churn.unwrap();
        let rounds = writer.join().unwrap();
        assert!(read(&rows, &counted).iter().all(|&value| value == rounds));
    });
}
