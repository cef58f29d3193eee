//! Bounded tables, initialisers, and operations on whole tables.

use sparsewire::{Client, ErrorKind, Init, Optimizer, Pull, Shrink, Table, TableOptions};

use crate::sparse::plain_sgd;
use crate::support::{Cluster, pull, scaled};

on_every_transport!(
    a_bounded_table_has_every_id_and_names_one_out_of_range,
    missing_rows_are_the_same_on_any_number_of_servers_or_zeros_on_request,
    clearing_resets_rows_and_state_for_every_client,
    shrinking_drops_idle_or_rare_rows_and_their_space_is_reused,
    a_scan_gives_every_row_once,
    a_key_is_admitted_at_its_nth_push,
    a_client_with_another_list_gets_an_error,
);

fn sorted_rows(table: &Table) -> Vec<(u64, Vec<f32>)> {
    let mut rows = Vec::new();
    for batch in table.scan().map(Result::unwrap) {
        rows.extend(
            batch
                .keys
                .iter()
                .copied()
                .zip(batch.rows.chunks(table.dim()).map(<[f32]>::to_vec)),
        );
    }
    rows.sort_by_key(|(key, _)| *key);
    rows
}

fn sorted_keys(table: &Table) -> Vec<u64> {
    sorted_rows(table).into_iter().map(|(key, _)| key).collect()
}

fn a_bounded_table_has_every_id_and_names_one_out_of_range(transport: &str) {
    let cluster = Cluster::start(transport, 3);
    let client = cluster.client();
    // With two rows, one server has none.
    for rows in [2, 10] {
        let table = client
            .bounded_table(
                &format!("t{rows}"),
                rows,
                2,
                &plain_sgd().init(Init::constant(1.0)),
            )
            .unwrap();
        assert_eq!(table.len().unwrap(), rows);
        table
            .push(&[rows - 1, 0, rows - 1], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
            .unwrap();
        assert_eq!(
            pull(&table, &[0, rows - 1, 0]),
            [-2.0, -3.0, -5.0, -7.0, -2.0, -3.0]
        );
        assert_eq!(sorted_keys(&table), (0..rows).collect::<Vec<_>>());

        for error in [
            table.pull(&[0, rows], &mut [0.0; 4]).unwrap_err(),
            table.push(&[0, rows], &[1.0; 4]).unwrap_err(),
        ] {
            assert_eq!(
                (error.kind(), error.keys()),
                (ErrorKind::OutOfRange, &[rows][..])
            );
            assert!(
                error.to_string().contains(&format!("id {rows} ")),
                "{error}"
            );
        }
        assert_eq!(
            table.remove(&[0]).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
        assert_eq!(pull(&table, &[0]), [-2.0, -3.0]);
    }
}

fn missing_rows_are_the_same_on_any_number_of_servers_or_zeros_on_request(transport: &str) {
    let options = plain_sgd().init(Init::normal(0.0, 1.0, 9));
    let keys: Vec<u64> = (0..50).rev().collect();
    let results = [1, 3].map(|servers| {
        let cluster = Cluster::start(transport, servers);
        let client = cluster.client();
        let sparse = client.sparse_table("sparse", 3, &options).unwrap();
        let rows = pull(&sparse, &keys);
        assert_eq!(
            rows,
            pull(
                &client.bounded_table("bounded", 50, 3, &options).unwrap(),
                &keys
            )
        );

        sparse.push(&[49], &[0.0; 3]).unwrap();
        let mut out = [f32::NAN; 6];
        client
            .pull_many(
                &[Pull::new(&sparse, &[49, 48]).zeros_for_missing(true)],
                &mut [&mut out],
            )
            .unwrap();
        assert_eq!(out, [rows[0], rows[1], rows[2], 0.0, 0.0, 0.0]);
        rows
    });
    assert_eq!(results[0], results[1]);
    assert!(results[0].iter().all(|value| *value != 0.0));
}

fn clearing_resets_rows_and_state_for_every_client(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let (client, other) = (cluster.client(), cluster.client());
    let options = TableOptions::new(Optimizer::adagrad(1.0)).init(Init::constant(5.0));
    for table in [
        client.sparse_table("s", 1, &options).unwrap(),
        client.bounded_table("b", 4, 1, &options).unwrap(),
    ] {
        let theirs = other.open_table(table.name()).unwrap();
        for _ in 0..2 {
            drop(table.push_async(&[0, 1, 2], &[3.0; 3]).unwrap());
            table.flush().unwrap();
            assert_eq!(
                pull(&theirs, &[0, 1, 2, 3]),
                [4.0, 4.0, 4.0, 5.0],
                "Adagrad's first step is the rate"
            );
            table.clear().unwrap();
            assert_eq!(pull(&theirs, &[0, 1, 2, 3]), [5.0; 4]);
        }
        assert_eq!(
            theirs.len().unwrap(),
            if table.name() == "s" { 0 } else { 4 }
        );
    }
}

fn shrinking_drops_idle_or_rare_rows_and_their_space_is_reused(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let client = cluster.client();
    let table = client.sparse_table("t", 8, &plain_sgd()).unwrap();
    let push = |keys: &[u64]| table.push(keys, &vec![1.0; keys.len() * 8]).unwrap();
    push(&[1, 2, 3, 4]);
    push(&[1, 2, 3, 3]);
    client.advance_step(5).unwrap();
    push(&[1, 5]);
    client.advance_step(2).unwrap();
    assert_eq!(table.shrink(Shrink::default().idle_for(8)).unwrap(), 0);
    assert_eq!(
        table
            .shrink(Shrink::default().pushed_fewer_than(2))
            .unwrap(),
        2
    );
    assert_eq!(sorted_keys(&table), [1, 2, 3]);
    assert_eq!(table.shrink(Shrink::default().idle_for(7)).unwrap(), 2);
    assert_eq!(sorted_keys(&table), [1]);
    assert_eq!(
        table.shrink(Shrink::default()).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );

    let rows = scaled(transport, 50_000) as u64;
    let bytes: Vec<u64> = (1..=6)
        .map(|wave| {
            push(&(wave * rows..(wave + 1) * rows).collect::<Vec<_>>());
            let bytes = table.stats().unwrap().iter().map(|share| share.bytes).sum();
            assert_eq!(
                table
                    .shrink(Shrink::default().pushed_fewer_than(2))
                    .unwrap(),
                rows
            );
            bytes
        })
        .collect();
    assert!(
        bytes[0] >= rows * 32 && bytes[5] < bytes[0] * 2,
        "{bytes:?}"
    );
}

fn a_scan_gives_every_row_once(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let table = cluster
        .client()
        .sparse_table("t", 255, &plain_sgd())
        .unwrap();
    assert_eq!(table.scan().count(), 0);
    let expected: Vec<(u64, Vec<f32>)> =
        (0..5000).map(|i| (i << 50, vec![i as f32; 255])).collect();
    let (keys, rows): (Vec<u64>, Vec<Vec<f32>>) = expected.iter().cloned().unzip();
    table.assign(&keys, &rows.concat()).unwrap();
    assert!(table.scan().count() > 2, "it streams");
    assert!(sorted_rows(&table) == expected);
    let shares: Vec<u64> = table
        .stats()
        .unwrap()
        .iter()
        .map(|share| share.rows)
        .collect();
    assert!(
        shares.len() == 2 && shares[0] + shares[1] == 5000 && shares[0].abs_diff(shares[1]) < 500,
        "{shares:?}"
    );
}

fn a_key_is_admitted_at_its_nth_push(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let table = cluster
        .client()
        .sparse_table("t", 1, &plain_sgd().admit_at(3))
        .unwrap();
    table.push(&[1, 2, 2, 2], &[1.0; 4]).unwrap();
    table.push(&[1], &[1.0]).unwrap();
    assert_eq!(
        (table.len().unwrap(), pull(&table, &[1, 2])),
        (0, vec![0.0, 0.0])
    );
    table.push(&[2, 1], &[1.0, 7.0]).unwrap();
    assert_eq!(
        (table.len().unwrap(), pull(&table, &[1, 2])),
        (1, vec![-7.0, 0.0])
    );
    table.push(&[1], &[1.0]).unwrap();
    assert_eq!(pull(&table, &[1]), [-8.0]);
    assert_eq!(
        table
            .stats()
            .unwrap()
            .iter()
            .map(|share| share.candidates)
            .sum::<u64>(),
        1
    );

    // Three clients at once, each with one push of every key.
    let keys: Vec<u64> = (100..3000).collect();
    std::thread::scope(|scope| {
        for table in [(); 3].map(|()| cluster.client().open_table("t").unwrap()) {
            let keys = &keys;
            scope.spawn(move || table.push(keys, &vec![1.0; keys.len()]).unwrap());
        }
    });
    assert_eq!(pull(&table, &keys), vec![-1.0; keys.len()]);
}

fn a_client_with_another_list_gets_an_error(transport: &str) {
    let (cluster, other) = (Cluster::start(transport, 2), Cluster::start(transport, 2));
    let [a, b, c, d] = [0, 1, 2, 3].map(|i| [&cluster, &other][i / 2].addresses[i % 2].as_str());
    let refused = |list: &[&str]| {
        let error = Client::connect(&cluster.config().servers(list.iter().copied())).unwrap_err();
        assert_eq!(
            error.kind(),
            ErrorKind::WrongServerList,
            "{list:?}: {error}"
        );
    };
    cluster.client();
    for list in [&[b, a][..], &[a], &[c, a], &[a, b, c], &[c, c]] {
        refused(list);
    }
    // None of those gave the other servers a place.
    other.client();
    refused(&[a, d]);
}
