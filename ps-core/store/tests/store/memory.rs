//! The limit, the reuse of space, and what a client can do with a descriptor.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Instant;

use rustix::fs::{FallocateFlags, MemfdFlags};
use sparsewire_store::{
    KernelFeatures, Pool, PoolView, ReadError, Reservation, Rounding, Rows, Segment,
};

use crate::support::*;

/// Adds keys from `first` on until not one more fits, and returns the first that did not.
fn fill_to_the_limit(rows: &Rows, first: u64) -> u64 {
    let mut next = first;
    for batch in [1000, 30, 1] {
        while fill(rows, &range(next..next + batch)).is_ok() {
            next += batch;
        }
    }
    next
}

#[test]
fn at_the_limit_new_keys_are_refused_whole_and_old_ones_still_train() {
    for limit_bytes in [MIB, 40 * MIB] {
        let pool = Pool::new(limit_bytes).unwrap();
        let rows = sparse(&pool, 32, 32);
        let count = fill_to_the_limit(&rows, 0);
        assert!(count * 256 > limit_bytes * 7 / 10, "only {count} rows fit");
        assert!(
            pool.used_bytes() <= pool.allocated_bytes() && pool.allocated_bytes() <= limit_bytes
        );

        let error = out_of_memory(fill(&rows, &range(0..count + 1000)));
        assert_eq!(error.limit_bytes, limit_bytes);
        assert!(error.needed_bytes > 0);
        assert_eq!(rows.len(), count);
        assert!(!rows.contains(count).unwrap());

        let _staging = pool
            .charge(limit_bytes / 20)
            .expect("a full server can stage a push");
        assert_tagged(&rows, &range(0..count));
        increment(&rows, &range(0..count), &mut Reservation::default());
        assert_eq!(read(&rows, &[7]), [8.0]);
    }
}

#[test]
fn at_the_limit_removed_and_cancelled_rows_make_room() {
    let pool = Pool::new(8 * MIB).unwrap();
    let rows = sparse(&pool, 64, 0);
    let count = fill_to_the_limit(&rows, 0);
    for round in 0..10 {
        assert_eq!(rows.remove(&range(round * 100..(round + 1) * 100)), 100);
        let mut reservation = Reservation::default();
        rows.reserve(&range(1 << 40..(1 << 40) + 100), &mut reservation)
            .unwrap();
        let new = range(count + round * 100..count + (round + 1) * 100);
        assert!(
            fill(&rows, &new).is_err(),
            "the reserved rows were given away"
        );
        reservation.cancel();
        // Duplicates need no rows of their own.
        fill(&rows, &new.repeat(3)).unwrap();
    }
    assert_tagged(&rows, &range(1000..count + 1000));
}

#[test]
fn a_reservation_holds_though_its_keys_are_removed_and_the_pool_fills() {
    let pool = Pool::new(4 * MIB).unwrap();
    let (rows, keys, mut reservation) =
        (sparse(&pool, 16, 0), range(0..2000), Reservation::default());
    fill(&rows, &keys[..1000]).unwrap();
    rows.reserve(&keys, &mut reservation).unwrap();
    assert_eq!(retain(&rows, |_, _| false), 1000);
    let end = fill_to_the_limit(&rows, 2000);
    rows.update(&keys, &mut reservation, |i, row| {
        assert!(row.is_new);
        row.weights.fill(tag(keys[i]));
    });
    assert_tagged(&rows, &range(0..end));
}

#[test]
fn what_cannot_fit_takes_nothing() {
    let pool = Pool::new(4 * MIB).unwrap();
    let rows = sparse(&pool, 64, 0);
    let used_bytes = pool.used_bytes();
    assert_eq!(
        out_of_memory(fill(&rows, &range(0..20_000))).needed_bytes,
        20_000 * 256
    );
    for len in [20_000, u64::MAX] {
        assert!(Rows::new(&pool, layout(64, 0, Some(len)), 1).is_err());
    }
    assert!(pool.charge(u64::MAX).is_err());
    assert_eq!(pool.used_bytes(), used_bytes);
    assert!(
        Pool::new(100)
            .unwrap_err()
            .to_string()
            .contains("100 bytes is too low")
    );
}

#[test]
fn a_charge_counts_until_it_is_dropped() {
    let pool = Pool::new(8 * MIB).unwrap();
    let charge = pool.charge(6 * MIB).unwrap();
    assert_eq!(pool.used_bytes(), 6 * MIB);
    assert_eq!(pool.charge(3 * MIB).unwrap_err().needed_bytes, 3 * MIB);
    let three_mib = layout(256, 0, Some(3072));
    assert!(Rows::new(&pool, three_mib, 1).is_err());
    drop(charge);
    assert!(Rows::new(&pool, three_mib, 1).is_ok());
}

#[test]
fn a_table_whose_keys_keep_changing_stays_the_same_size() {
    let pool = pool();
    let rows = sparse(&pool, 16, 16);
    fill(&rows, &range(0..20_000)).unwrap();
    let bytes = rows.bytes();
    for first in (0..400_000).step_by(500) {
        assert_eq!(rows.remove(&range(first..first + 500)), 500);
        fill(&rows, &range(first + 20_000..first + 20_500)).unwrap();
    }
    assert!(
        rows.bytes() < bytes * 5 / 4,
        "it grew from {bytes} to {} bytes",
        rows.bytes()
    );
    assert_tagged(&rows, &range(400_000..420_000));
}

#[test]
fn the_memory_of_a_dropped_table_serves_any_other_and_an_array_starts_at_zero() {
    let pool = Pool::new(16 * MIB).unwrap();
    for dim in [5, 32, 100] {
        let rows = sparse(&pool, dim, 1);
        fill_to_the_limit(&rows, 1);
        assert_eq!(pool.used_bytes(), rows.bytes());
        drop(rows);
        assert_eq!(pool.used_bytes(), 0);

        let (len, mut seen) = (12 * MIB / (4 * dim as u64 + 12), 0);
        array(&pool, dim, 1, len).for_each_mut(0, |_, row| {
            assert!(
                row.weights
                    .iter()
                    .chain(&*row.state)
                    .all(|value| value.to_bits() == 0)
            );
            assert_eq!(*row.counters, Default::default());
            seen += 1;
            Rounding::NEAREST
        });
        assert_eq!(seen, len);
    }
}

#[test]
fn small_tables_and_small_servers_stay_small() {
    let pool = Pool::new(u64::MAX).unwrap();
    assert!(pool.allocated_bytes() <= 4 * MIB);
    let tables: Vec<Rows> = (0..5000).map(|_| sparse(&pool, 8, 8)).collect();
    tables
        .iter()
        .for_each(|rows| fill(rows, &[1, 2, 3]).unwrap());
    assert!(pool.used_bytes() < 5000 * 1500, "{pool:?}");
    assert_eq!(pool.share(0, usize::MAX).len(), 1);
}

#[test]
fn a_row_costs_at_most_40_bytes_beyond_its_floats_for_any_pattern_of_keys() {
    for shift in [0, 3, 32] {
        let pool = pool();
        let (rows, mut overheads) = (sparse(&pool, 1, 0), Vec::new());
        for first in (0..600_000).step_by(10_000) {
            let keys: Vec<u64> = (first..first + 10_000).map(|key| key << shift).collect();
            fill(&rows, &keys).unwrap();
            overheads.push(rows.bytes() / rows.len() - 4);
        }
        let mean = overheads.iter().sum::<u64>() / overheads.len() as u64;
        assert!(mean <= 40, "{overheads:?}");
    }
}

#[test]
fn the_kernel_has_allocated_all_that_is_in_use() {
    for huge_pages in [true, false] {
        let features = KernelFeatures {
            huge_pages,
            ..Default::default()
        };
        let pool = Pool::with_features(1024 * MIB, features).unwrap();
        let rows = array(&pool, 1024, 0, 10_000);
        let files = pool.share(0, usize::MAX).into_iter();
        let files = files.map(|(_, fd)| File::from(fd.as_fd().try_clone_to_owned().unwrap()));
        let backed_bytes: u64 = files
            .map(|file| file.metadata().unwrap().blocks() * 512)
            .sum();
        assert!(
            (rows.bytes()..rows.bytes() + 20 * MIB).contains(&backed_bytes),
            "{backed_bytes}"
        );
        assert!(huge_pages || pool.huge_page_bytes() == 0);
        assert_eq!(
            read_mapped(&view_of(&pool), &rows, &[0, 9999]),
            Ok(vec![0.0; 2])
        );
    }
}

#[test]
#[allow(unsafe_code)]
fn a_client_can_neither_write_nor_resize() {
    for seal_future_write in [true, false] {
        let features = KernelFeatures {
            seal_future_write,
            ..Default::default()
        };
        let pool = Pool::with_features(64 * MIB, features).unwrap();
        let rows = sparse(&pool, 4, 0);
        let (segment, fd) = pool.share(0, 1).remove(0);
        let file = File::from(fd.as_fd().try_clone_to_owned().unwrap());
        assert!(file.write_at(&[1], 0).is_err());
        assert!(file.set_len(0).is_err() && file.set_len(2 * segment.len).is_err());
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        assert!(rustix::fs::fallocate(&file, punch, 0, 4096).is_err());
        // SAFETY: neither mapping is ever read or written.
        unsafe {
            assert!(memmap2::MmapMut::map_mut(&file).is_err());
            assert!(memmap2::Mmap::map(&file).unwrap().make_mut().is_err());
        }
        // Without the seal only the file's mode stands in the way, and root passes that.
        if seal_future_write || !rustix::process::geteuid().is_root() {
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            let reopened = File::options().write(true).open(path);
            assert!(reopened.and_then(|file| file.write_at(&[1], 0)).is_err());
        }
        fill(&rows, &[9]).unwrap();
        assert_eq!(read_mapped(&view_of(&pool), &rows, &[9]), Ok(vec![9.0]));
    }
}

#[test]
fn a_view_refuses_a_segment_that_could_fault() {
    let (pool, view) = (pool(), PoolView::new());
    let (segment, fd) = pool.share(0, 1).remove(0);
    let copy = || fd.as_fd().try_clone_to_owned().unwrap();
    let unsealed = rustix::fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, segment.len).unwrap();
    let refusal = |index, segment, fd| view.add(index, segment, fd).unwrap_err().to_string();
    assert!(refusal(0, segment, unsealed).contains("not sealed"));
    assert!(
        refusal(
            0,
            Segment {
                len: 2 * segment.len,
                ..segment
            },
            copy()
        )
        .contains("another size")
    );
    assert!(refusal(usize::MAX, segment, copy()).contains("out of range"));
    assert_eq!(view.segments(), 0);
    view.add(0, segment, copy()).unwrap();
    view.add(0, segment, copy()).unwrap();
    assert_eq!(view.segments(), 1);
}

#[test]
fn where_death_would_not_show_clients_must_ask_the_server() {
    let features = KernelFeatures {
        robust_futex: false,
        ..Default::default()
    };
    let pool = Pool::with_features(MIB, features).unwrap();
    let rows = sparse(&pool, 4, 0);
    assert_eq!(
        read_mapped(&view_of(&pool), &rows, &[1]),
        Err(ReadError::Busy)
    );
    assert_eq!(read(&rows, &[1]), [ABSENT]);
}

#[test]
fn memory_that_is_being_allocated_ahead_is_not_refused() {
    let rows_of = |kib: u64| layout(256, 0, Some(kib));
    for _ in 0..40 {
        // Of the two steps of 2 MiB that the charge leaves, the pool starts with the first.
        let pool = Pool::new(32 * MIB).unwrap();
        let _charge = pool.charge(28 * MIB).unwrap();
        let _first = Rows::new(&pool, rows_of(1900), 1).unwrap();
        // So little is left that the pool's thread takes the second, which counts from its start.
        let start = Instant::now();
        while pool.allocated_bytes() < 32 * MIB {
            assert!(start.elapsed().as_secs() < 60, "nothing is allocated ahead");
        }
        Rows::new(&pool, rows_of(1024), 1).unwrap();
    }
}
