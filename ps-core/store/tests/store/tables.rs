//! What a table does for one thread.

use std::collections::{BTreeMap, HashMap};

use sparsewire_store::{
    Address, Counters, Dtype, PoolView, ReadError, Reservation, Rounding, Rows,
};

use crate::support::*;

fn scan_all(rows: &Rows, max_rows: usize) -> BTreeMap<u64, (Vec<f32>, Counters)> {
    let (mut seen, mut cursor) = (BTreeMap::new(), Some(0));
    while let Some(from) = cursor {
        let before = seen.len();
        cursor = rows
            .scan(from, max_rows, |key, row| {
                let floats = [row.weights, row.state].concat();
                assert!(
                    seen.insert(key, (floats, row.counters)).is_none(),
                    "key {key} came twice"
                );
            })
            .unwrap();
        assert!(seen.len() - before <= max_rows.max(1));
    }
    seen
}

#[test]
fn no_key_is_reserved() {
    let pool = pool();
    let (rows, keys) = (sparse(&pool, 4, 0), [0, 1 << 63, u64::MAX]);
    assert_eq!(read(&rows, &keys), [ABSENT; 3]);
    assert_eq!(rows.len(), 0, "a read must not insert");
    for (i, &key) in keys.iter().enumerate() {
        assert!(!rows.contains(key).unwrap());
        fill(&rows, &[key]).unwrap();
        assert!(rows.contains(key).unwrap());
        assert_eq!(rows.len(), i as u64 + 1);
    }
    assert_tagged(&rows, &keys);
    assert_eq!(
        read_mapped(&view_of(&pool), &rows, &keys).unwrap(),
        keys.map(tag)
    );
    assert_eq!(rows.remove(&keys), 3);
    assert_eq!(read(&rows, &keys), [ABSENT; 3]);
}

#[test]
fn empty_batches_and_empty_arrays_work() {
    let pool = pool();
    for rows in [sparse(&pool, 4, 4), array(&pool, 4, 4, 0)] {
        fill(&rows, &[]).unwrap();
        assert!(read(&rows, &[]).is_empty());
        assert_eq!(read_mapped(&view_of(&pool), &rows, &[]), Ok(vec![]));
        assert_eq!(
            rows.scan(0, 10, |key, _| panic!("found key {key}"))
                .unwrap(),
            None
        );
        assert!(rows.is_empty());
    }
}

#[test]
fn every_float_of_every_shape_keeps_its_place() {
    let pool = pool();
    let shapes = [
        (1, 0),
        (3, 6),
        (8, 8),
        (16, 1),
        (21, 1),
        (32, 1),
        (32, 32),
        (64, 5),
        (128, 256),
    ];
    for (dim, state_len) in shapes
        .into_iter()
        .chain([(16_384, 0), (65_536, 3 * 65_536 + 1)])
    {
        let count = (600_000 / (dim + state_len)).clamp(3, 5000) as u64;
        let floats = |key: u64| (0..dim + state_len).map(move |i| (key * 1000 + i as u64) as f32);
        let counters = |key: u64| Counters {
            last_step: u32::MAX - key as u32,
            pushes: key as u32,
            written_us: 0,
        };
        for rows in [
            sparse(&pool, dim, state_len),
            array(&pool, dim, state_len, count),
        ] {
            let (keys, mut reservation) = (range(0..count), Reservation::default());
            rows.reserve(&keys, &mut reservation).unwrap();
            rows.update(&keys, &mut reservation, |i, row| {
                assert_eq!((row.weights.len(), row.state.len()), (dim, state_len));
                assert_eq!(*row.counters, Counters::default());
                assert!(
                    dim % 16 != 0 || row.weights.as_ptr().addr() % 64 == 0,
                    "extra cache line"
                );
                let targets = row.weights.iter_mut().chain(row.state);
                targets
                    .zip(floats(keys[i]))
                    .for_each(|(to, from)| *to = from);
                *row.counters = counters(keys[i]);
            });
            let expected = keys
                .iter()
                .map(|&key| (key, (floats(key).collect(), counters(key))));
            assert!(scan_all(&rows, 700) == expected.collect(), "{rows:?}");

            let mut out = vec![0.0; keys.len() * dim];
            let missing = |i, _: &mut [f32]| panic!("key {i} is missing");
            view_of(&pool)
                .read(rows.address(), dim, &keys, &mut out, missing)
                .unwrap();
            assert!(
                out.into_iter()
                    .eq(keys.iter().flat_map(|&key| floats(key).take(dim)))
            );
        }
    }
}

#[test]
fn a_table_behaves_like_a_hash_map() {
    for (seed, key_space) in [(1, 8), (2, 300), (3, 5000), (4, 40_000)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let pool = pool();
        let (rows, view) = (
            Rows::new(&pool, layout(3, 2, None), seed).unwrap(),
            view_of(&pool),
        );
        let mut model: HashMap<u64, u32> = HashMap::new();
        let mut waiting: Vec<(Vec<u64>, Reservation)> = Vec::new();
        for _ in 0..1500 {
            let len = random.usize(..key_space.min(400) as usize);
            let keys: Vec<u64> = (0..len)
                .map(|_| random.u64(..key_space).rotate_right(3))
                .collect();
            match random.u32(..100) {
                0..30 if waiting.len() < 4 => {
                    let mut reservation = Reservation::default();
                    rows.reserve(&keys, &mut reservation).unwrap();
                    waiting.push((keys, reservation));
                }
                0..60 if !waiting.is_empty() => {
                    let (keys, mut reservation) =
                        waiting.swap_remove(random.usize(..waiting.len()));
                    if random.u32(..8) > 0 {
                        rows.update(&keys, &mut reservation, |i, row| {
                            let pushes = model.entry(keys[i]).or_default();
                            assert_eq!((row.is_new, row.counters.pushes), (*pushes == 0, *pushes));
                            *pushes += 1;
                            row.counters.pushes = *pushes;
                            row.weights.fill(tag(keys[i]) + *pushes as f32);
                            row.state.fill(*pushes as f32);
                        });
                    }
                }
                60..72 => {
                    let removed = keys
                        .iter()
                        .filter(|key| model.remove(key).is_some())
                        .count();
                    assert_eq!(rows.remove(&keys), removed as u64);
                }
                72 => {
                    let before = model.len();
                    model.retain(|key, pushes| key % 5 != 0 || *pushes > 1);
                    let removed =
                        retain(&rows, |key, counters| key % 5 != 0 || counters.pushes > 1);
                    assert_eq!(removed, (before - model.len()) as u64);
                }
                73 => {
                    let mut seen = HashMap::new();
                    rows.for_each_mut(0, |key, row| {
                        assert_eq!(row.state[1], row.counters.pushes as f32);
                        assert!(seen.insert(key, row.counters.pushes).is_none());
                        Rounding::NEAREST
                    });
                    assert!(seen == model);
                }
                74 => {
                    let seen = scan_all(&rows, random.usize(..=model.len()).max(model.len() / 50));
                    assert_eq!(seen.len(), model.len());
                    assert!(
                        seen.iter()
                            .all(|(key, (_, counters))| model[key] == counters.pushes)
                    );
                }
                _ => {
                    let value = |key| model.get(key).map_or(ABSENT, |&n| tag(*key) + n as f32);
                    let expected: Vec<f32> = keys.iter().map(value).collect();
                    assert_eq!(read(&rows, &keys), expected);
                    assert_eq!(read_mapped(&view, &rows, &keys), Ok(expected));
                    assert!(
                        keys.iter()
                            .all(|key| rows.contains(*key).unwrap() == model.contains_key(key))
                    );
                }
            }
            assert_eq!(rows.len(), model.len() as u64);
        }
    }
}

#[test]
fn a_split_batch_lands_at_its_positions() {
    let pool = pool();
    for (rows, absent) in [(sparse(&pool, 2, 0), ABSENT), (array(&pool, 2, 0, 10), 0.0)] {
        fill(&rows, &[5, 7]).unwrap();
        let mut out = [9.0; 8];
        let missing = |i, row: &mut [f32]| row.fill(if i == 1 { ABSENT } else { f32::NAN });
        let view = view_of(&pool);
        view.read_at(rows.address(), 2, &[7, 6, 5], &[3, 0, 1], &mut out, missing)
            .unwrap();
        assert_eq!(values(&out, 2), [absent, 5.0, 9.0, 7.0]);
    }
}

#[test]
fn any_cursor_is_harmless() {
    let pool = pool();
    for rows in [sparse(&pool, 2, 0), array(&pool, 2, 0, 9000)] {
        fill(&rows, &range(0..9000)).unwrap();
        for cursor in [1, 8999, 9000, 1 << 32, 1 << 63, u64::MAX - 1, u64::MAX] {
            for max_rows in [0, 5, usize::MAX] {
                let next = rows
                    .scan(cursor, max_rows, |key, row| {
                        assert_eq!(row.weights[0], tag(key))
                    })
                    .unwrap();
                assert!(next.is_none_or(|next| next > cursor));
            }
        }
    }
}

#[test]
fn a_panic_in_an_update_unlocks_the_row_and_hides_a_new_one() {
    let pool = pool();
    for (rows, len, third) in [
        (sparse(&pool, 2, 0), 1, ABSENT),
        (array(&pool, 2, 0, 4), 4, 0.0),
    ] {
        let mut reservation = Reservation::default();
        rows.reserve(&[1, 2], &mut reservation).unwrap();
        panic_message(|| {
            rows.update(&[1, 2], &mut reservation, |i, row| {
                assert!(i == 0, "the update rule failed");
                row.weights.fill(1.0);
            });
        });
        assert_eq!(
            read_mapped(&view_of(&pool), &rows, &[1, 2]),
            Ok(vec![1.0, third])
        );
        assert_eq!(rows.len(), len);
        fill(&rows, &[2]).unwrap();
        assert_tagged(&rows, &[1, 2]);
    }
}

#[test]
fn misuse_panics_with_its_cause() {
    let pool = pool();
    let (bounded, rows, other) = (
        array(&pool, 2, 0, 5),
        sparse(&pool, 2, 0),
        sparse(&pool, 2, 0),
    );
    let mut reservation = Reservation::default();
    for message in [
        panic_message(|| drop(read(&bounded, &[0, 5]))),
        panic_message(|| drop(read_mapped(&view_of(&pool), &bounded, &[5]))),
        panic_message(|| fill(&bounded, &[5]).unwrap()),
        panic_message(|| bounded.update(&[5], &mut reservation, |_, _| {})),
    ] {
        assert_eq!(message, "key 5 is out of range for an array of 5 rows");
    }
    other.reserve(&[1], &mut reservation).unwrap();
    assert!(
        panic_message(|| rows.update(&[1], &mut reservation, |_, _| {}))
            .contains("needs the reservation")
    );
    assert!(
        panic_message(|| other.update(&[2], &mut reservation, |_, _| {})).contains("were reserved")
    );
}

#[test]
fn a_retired_or_dropped_table_is_stale_and_a_dropped_pool_is_dead() {
    let pool = pool();
    let (rows, view) = (sparse(&pool, 2, 0), view_of(&pool));
    let address = rows.address();
    fill(&rows, &[3]).unwrap();
    assert_eq!(view.mark(address), Ok(0));
    rows.set_mark(17);
    assert_eq!(view.mark(address), Ok(17));
    assert_eq!(
        view.read(address, 1, &[3], &mut [0.0], |_, _| {}),
        Err(ReadError::Stale)
    );

    rows.retire();
    assert_eq!(read_mapped(&view, &rows, &[3]), Err(ReadError::Stale));
    assert_tagged(&rows, &[3]);
    drop(rows);
    let next = sparse(&pool, 2, 0);
    assert_eq!(next.address().offset, address.offset);
    assert_eq!(view.mark(address), Err(ReadError::Stale));
    assert_eq!(view.mark(next.address()), Ok(0));

    let address = next.address();
    drop((next, pool));
    assert_eq!(view.mark(address), Err(ReadError::Dead));
}

#[test]
fn a_view_says_when_it_lacks_segments() {
    let pool = pool();
    let (rows, view, keys) = (sparse(&pool, 1024, 0), PoolView::new(), range(0..6000));
    assert_eq!(read_mapped(&view, &rows, &[1]), Err(ReadError::Unmapped));
    catch_up(&view, &pool);
    fill(&rows, &keys).unwrap();
    assert_eq!(read_mapped(&view, &rows, &keys), Err(ReadError::Unmapped));
    catch_up(&view, &pool);
    assert_eq!(read_mapped(&view, &rows, &keys), Ok(read(&rows, &keys)));
}

#[test]
fn no_contents_of_memory_make_a_read_fault_or_hang() {
    // Rows full of made-up words stand in for headers, directories, pages and lists of chunks.
    const WORDS: usize = 4096;
    // Types of rows, and a table that has some on disk.
    const FORMS: [u8; 4] = [
        Dtype::Float32 as u8,
        Dtype::BFloat16 as u8,
        Dtype::Int8 as u8,
        Dtype::Float32 as u8 | 0x10,
    ];
    let pool = pool();
    let (rows, view) = (array(&pool, 2 * WORDS, 0, 1), view_of(&pool));
    let (mut random, mut reservation) = (fastrand::Rng::with_seed(5), Reservation::default());
    let (generation, mut outcomes) = (77, HashMap::new());
    for _ in 0..30 {
        rows.reserve(&[0], &mut reservation).unwrap();
        rows.update(&[0], &mut reservation, |_, row| {
            for (i, halves) in row.weights.chunks_mut(2).enumerate() {
                let word = match (i % 16, random.u32(..8)) {
                    (0, _) => generation,
                    (1, kind) => 2 | u64::from(FORMS[kind as usize % 4]) << 24,
                    (7, kind) => u64::MAX - u64::from(kind % 2),
                    (_, 0) => random.u64(..),
                    (_, 1) => random.u64(..16 * MIB),
                    (_, 4) => random.u64(..8 * WORDS as u64) & !0x3f | random.u64(..2048) << 48,
                    (_, 2 | 3) => random.u64(..8),
                    _ => random.u64(..8 * WORDS as u64) & !0x38,
                };
                halves.copy_from_slice(&[word as u32, (word >> 32) as u32].map(f32::from_bits));
            }
        });
        for offset in (0..8 * WORDS as u64)
            .step_by(128)
            .chain([15 * MIB, 1 << 40, u64::MAX])
        {
            let (address, mut out) = (Address { offset, generation }, [0.0; 6]);
            let outcome = view.read(address, 2, &[0, 1, 7], &mut out, |_, _| {});
            *outcomes.entry(format!("{outcome:?}")).or_insert(0) += 1;
        }
    }
    assert_eq!(
        outcomes.len(),
        4,
        "every outcome but death should occur: {outcomes:?}"
    );
}
