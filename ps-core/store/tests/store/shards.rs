//! Tables of several shards.

use std::collections::BTreeSet;

use sparsewire_store::{Pool, Reservation, Rounding, Rows, Sharding};

use crate::support::*;

fn sharded(pool: &std::sync::Arc<Pool>, array_rows: Option<u64>) -> Rows {
    Rows::sharded(pool, layout(3, 2, array_rows), 1, Sharding::new(3, 8)).unwrap()
}

fn keys_of(rows: &Rows, shard: usize, count: u64) -> Vec<u64> {
    (0..count)
        .filter(|&key| rows.shard_of(key) == shard)
        .collect()
}

#[test]
fn shards_grow_at_once_and_are_read_and_scanned_as_one_table() {
    const KEYS: u64 = 200_000;
    for array_rows in [None, Some(KEYS)] {
        let pool = pool();
        let rows = sharded(&pool, array_rows);
        std::thread::scope(|scope| {
            for shard in 0..rows.shards() {
                let (rows, keys) = (&rows, keys_of(&rows, shard, KEYS));
                scope.spawn(move || keys.chunks(500).for_each(|keys| fill(rows, keys).unwrap()));
            }
        });
        assert_eq!(rows.len(), KEYS);

        let keys = range(0..KEYS + array_rows.map_or(1000, |_| 0));
        let mut out = vec![0.0; keys.len() * 3];
        let view = view_of(&pool);
        view.read(rows.address(), 3, &keys, &mut out, |_, row| {
            row.fill(ABSENT)
        })
        .unwrap();
        for (&key, row) in keys.iter().zip(out.chunks(3)) {
            assert_eq!(row[0], if key < KEYS { tag(key) } else { ABSENT });
        }

        let (mut seen, mut cursor) = (BTreeSet::new(), Some(0));
        while let Some(at) = cursor {
            cursor = rows
                .scan(at, 777, |key, _| assert!(seen.insert(key)))
                .unwrap();
        }
        assert!(seen.into_iter().eq(0..KEYS));
        for shard in 0..rows.shards() {
            let mut lent = Vec::new();
            rows.for_each_mut(shard, |key, _| {
                lent.push(key);
                Rounding::NEAREST
            });
            lent.sort_unstable();
            assert_eq!(lent, keys_of(&rows, shard, KEYS));
        }
        if array_rows.is_none() {
            assert_eq!(retain(&rows, |key, _| key % 4 == 0), KEYS / 4 * 3);
        }
    }
}

#[test]
fn a_shard_inserts_while_another_is_in_the_middle_of_a_write() {
    let pool = pool();
    let rows = sharded(&pool, None);
    let (ours, mut reservation) = (keys_of(&rows, 0, 100), Reservation::default());
    rows.reserve(&ours, &mut reservation).unwrap();
    // This would never return if the shards shared a bucket or the lock for growth.
    rows.update(&ours, &mut reservation, |_, _| {
        fill(&rows, &keys_of(&rows, 1, 50_000)).unwrap()
    });
}

#[test]
fn a_batch_that_cannot_fit_is_refused_before_any_shard_takes_memory() {
    let pool = Pool::new(4 << 20).unwrap();
    let rows = sharded(&pool, None);
    let before = pool.used_bytes();
    assert!(rows.check_room(&range(0..1_000_000)).is_err());
    // These would fit in the part of the limit that is kept for private memory.
    let _others = Rows::new(&pool, layout(1000, 0, Some(950)), 1).unwrap();
    let before = pool.used_bytes().max(before);
    assert!(rows.check_room(&range(0..6000)).is_err());
    assert!(rows.check_room(&vec![7; 1_000_000]).is_ok());
    assert_eq!(pool.used_bytes(), before);
}

#[test]
fn at_the_limit_a_shard_uses_the_rows_that_others_have_freed() {
    let pool = Pool::new(4 << 20).unwrap();
    let rows = Rows::sharded(&pool, layout(1000, 0, None), 1, Sharding::new(1, 8)).unwrap();
    let full = (0..).find(|&key| fill(&rows, &[key]).is_err()).unwrap();
    let (gone, new) = (&keys_of(&rows, 0, full)[..3], keys_of(&rows, 1, full * 2));
    assert_eq!(rows.remove(gone), 3);
    fill(&rows, &new[new.len() - 3..]).unwrap();
    assert!(fill(&rows, &new[new.len() - 4..]).is_err());
    assert_eq!(rows.len(), full);

    let few = [new[new.len() - 1], gone[0], 1];
    let mut out = vec![0.0; 3 * 1000];
    rows.read(&few, &mut out, |_, row| row.fill(ABSENT))
        .unwrap();
    assert_eq!([out[0], out[1000]], [tag(few[0]), ABSENT]);
}
