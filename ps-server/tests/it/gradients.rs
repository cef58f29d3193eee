//! What a push may bring besides ordinary gradients, and what an optimizer's state survives.

use sparsewire::kvstore::{KvStore, Value};
use sparsewire::{
    Bags, ErrorKind, Init, Mode, Optimizer, Pooling, Push, Schedule, Table, TableOptions,
};

use crate::rounds::{summing, tables};
use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_close, assert_error, pull, random_values};

on_every_transport!(
    a_gradient_that_would_overflow_is_refused_before_any_server_gets_a_part,
    a_change_to_ftrl_goes_on_from_the_weights,
    a_refused_push_to_several_tables_changes_none,
    a_push_may_bring_its_own_rate,
    a_round_without_any_gradient_is_no_step,
    rows_with_their_state_and_count_train_on_with_the_same_bits,
);

const KEYS: [u64; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

fn a_gradient_that_would_overflow_is_refused_before_any_server_gets_a_part(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 1);
    let client = cluster.worker(0);
    let mut grads = [1.0; 16];
    grads[14] = 1e20;
    for name in [
        "adagrad",
        "row_wise_adagrad",
        "lazy_adam",
        "ftrl",
        "rmsprop",
    ] {
        for mode in [Mode::Async, Mode::Sync] {
            let optimizer = Optimizer::custom(name).with_lr(0.1);
            let options = TableOptions::new(optimizer.clone()).mode(mode);
            let table = client.sparse_table("t", 2, &options).unwrap();
            let bags = Bags::new(&[0], Pooling::Sum);
            for refused in [
                table.push(&KEYS, &grads),
                table.push_pooled(&KEYS, bags, &grads[14..]),
            ] {
                assert_error(
                    refused.unwrap_err(),
                    ErrorKind::NotFinite,
                    &["1e20", "`clip`"],
                );
            }
            if !optimizer.is_row_wise() {
                let tensor = client.dense_tensor("d", &[16], &options).unwrap();
                assert_eq!(tensor.push(&grads).unwrap_err().keys(), [14]);
                client.drop_table("d").unwrap();
            }
            assert_eq!(table.len().unwrap(), 0);

            // Another client's change counts at once.
            let theirs = cluster.client().open_table("t").unwrap();
            theirs.set_optimizer(&optimizer.clip(1.0)).unwrap();
            table.push(&KEYS, &grads).unwrap();
            assert_eq!(pull(&table, &[7]), pull(&table, &[0]), "{name}");
            client.drop_table("t").unwrap();
        }
    }
    let table = client.sparse_table("sgd", 2, &plain_sgd()).unwrap();
    table.push(&KEYS, &grads).unwrap();
    assert_eq!(pull(&table, &[7]), [-1e20, -1.0]);
}

#[test]
fn a_store_refuses_a_huge_gradient_before_it_pushes_any_key() {
    let store = KvStore::create("local").unwrap();
    for key in [1, 2] {
        store.init(key, Value::dense(&[1], &[5.0])).unwrap();
    }
    store.set_optimizer(&Optimizer::adagrad(1.0)).unwrap();
    let refused = store.push_many(&[(1.into(), &[1.0]), (2.into(), &[1e20])]);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::NotFinite);
    let mut value = [0.0];
    store.pull(1, &mut value).unwrap();
    assert_eq!(value, [5.0]);
}

fn a_change_to_ftrl_goes_on_from_the_weights(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let (client, weights) = (cluster.client(), [1.0, -2.0, 0.5, 0.0]);
    client.set_schedule(&Schedule::exponential(0.5)).unwrap();
    client.advance_step(2).unwrap();
    let ftrl = Optimizer::ftrl(1e-5);
    let variants = [
        ftrl.clone(),
        ftrl.clone().l1(0.5).l2(3.0).beta(1.0),
        ftrl.clone().lr_power(-0.3),
        ftrl.initial_accumulator(0.0),
    ];
    for (optimizer, scheduled) in variants.iter().zip([false, true].into_iter().cycle()) {
        let table = client
            .sparse_table("t", 4, &plain_sgd().scheduled(scheduled))
            .unwrap();
        table.assign(&KEYS, &weights.repeat(8)).unwrap();
        table.set_optimizer(optimizer).unwrap();
        table.push(&KEYS, &[1.0, 1.0, 0.0, 0.0].repeat(8)).unwrap();
        let rows = pull(&table, &KEYS);
        assert_close(&rows, &weights.repeat(8), 2e-5);
        assert!(rows[0] < 1.0 && rows[1] < -2.0, "{optimizer}: {rows:?}");

        // So it does after a new rate, an assignment, and a change of the schedule's multiplier.
        table
            .set_optimizer(&optimizer.clone().with_lr(1e-6))
            .unwrap();
        table.assign(&KEYS[..1], &[4.0, 0.0, -4.0, 1.0]).unwrap();
        client.advance_step(1).unwrap();
        let before = pull(&table, &KEYS);
        table.push(&KEYS, &[1.0; 32]).unwrap();
        assert_close(&pull(&table, &KEYS), &before, 2e-5);
        assert_eq!(
            table.optimizer().unwrap().unwrap(),
            optimizer.clone().with_lr(1e-6)
        );
        client.drop_table("t").unwrap();
    }

    // From weights of 0, both forms take the same steps.
    let ftrl = Optimizer::ftrl(0.1).l1(0.7).l2(0.2).beta(0.5);
    let [plain, keeping] = [false, true].map(|keep| {
        let options = TableOptions::new(ftrl.clone().keep_weights(keep));
        let table = client.sparse_table(&keep.to_string(), 4, &options).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        (0..20).for_each(|_| table.push(&KEYS, &random_values(&mut rng, 32)).unwrap());
        pull(&table, &KEYS)
    });
    assert!(plain.contains(&0.0) && plain.iter().any(|weight| weight.abs() > 0.01));
    assert_close(&keeping, &plain, 1e-5);
}

fn a_refused_push_to_several_tables_changes_none(transport: &str) {
    const DIM: usize = 1024;
    // The first cannot be staged. The second can, and its round then has no room for the rows.
    for rows in [5000, 2600] {
        let cluster =
            Cluster::with_args(transport, 1, &["--workers", "1", "--memory-limit", "16MiB"]);
        let client = cluster.worker(0);
        let plain = client.sparse_table("a", 1, &plain_sgd()).unwrap();
        let staged = client.sparse_table("s", DIM, &summing()).unwrap();
        let (keys, grads) = (Vec::from_iter(0..rows as u64), vec![1.0; rows * DIM]);
        let pushes = [
            Push::new(&plain, &[1], &[1.0]),
            Push::new(&staged, &keys, &grads),
        ];
        let cause = if rows == 5000 {
            "no room to stage"
        } else {
            "no room for new rows"
        };
        assert_error(
            client.push_many(&pushes).unwrap_err(),
            ErrorKind::RoundFailed,
            &[cause],
        );
        assert_eq!((pull(&plain, &[1]), plain.len().unwrap()), (vec![0.0], 0));
    }
}

fn a_push_may_bring_its_own_rate(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let client = cluster.client();
    let grads = random_values(&mut fastrand::Rng::with_seed(1), 24);
    for optimizer in [
        Optimizer::adamw(0.0),
        Optimizer::adagrad(0.3),
        Optimizer::ftrl(0.1),
    ] {
        let options = TableOptions::new(optimizer.clone()).init(Init::constant(1.0));
        let [riding, set] =
            ["riding", "set"].map(|name| client.sparse_table(name, 3, &options).unwrap());
        for lr in [Some(0.5), None, Some(0.01)] {
            let push = Push::new(&riding, &KEYS, &grads);
            client
                .push_many(&[lr.map_or(push, |lr| push.lr(lr))])
                .unwrap();
            set.set_optimizer(&optimizer.clone().with_lr(lr.unwrap_or(optimizer.lr())))
                .unwrap();
            set.push(&KEYS, &grads).unwrap();
            assert_eq!(pull(&riding, &KEYS), pull(&set, &KEYS), "{optimizer}");
        }
        ["riding", "set"]
            .iter()
            .for_each(|name| client.drop_table(name).unwrap());
    }

    let [(a, first), (b, second)] = tables(&cluster, &summing());
    let push = |table| Push::new(table, &KEYS, &[1.0; 8]);
    for lr in [-1.0, f64::NAN] {
        assert_error(
            a.push_many(&[push(&first).lr(lr)]).unwrap_err(),
            ErrorKind::InvalidArgument,
            &["`lr`"],
        );
    }
    b.push_many(&[push(&second).lr(7.0)]).unwrap();
    a.push_many(&[push(&first).lr(0.25)]).unwrap();
    assert_eq!(pull(&second, &KEYS), [-0.5; 8]);
}

fn a_round_without_any_gradient_is_no_step(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let coasting = TableOptions::new(Optimizer::sgd(1.0).momentum(0.5));
    let [(a, first), (b, second)] = tables(&cluster, &coasting.clone().mode(Mode::Sync));
    let plain = a.sparse_table("plain", 1, &coasting).unwrap();
    let updates =
        |table: &Table| Vec::from_iter(table.stats().unwrap().iter().map(|it| it.updates));

    // The mean is over both workers.
    a.push_many(&[&first, &plain].map(|table| Push::new(table, &[1], &[4.0])))
        .unwrap();
    b.push_many(&[Push::without_gradient(&second)]).unwrap();
    assert_eq!(pull(&first, &[1]), [-2.0]);

    a.push_many(&[&first, &plain].map(Push::without_gradient))
        .unwrap();
    assert!(!first.is_ready_for_pull().unwrap());
    b.push_many(&[Push::without_gradient(&second)]).unwrap();
    assert_eq!(
        (pull(&first, &[1]), updates(&first)),
        (vec![-2.0], vec![1, 1])
    );
    assert_eq!(
        (pull(&plain, &[1]), updates(&plain)),
        (vec![-4.0], vec![1, 1])
    );

    first.push(&[], &[]).unwrap();
    b.push_many(&[Push::without_gradient(&second)]).unwrap();
    assert_eq!(pull(&first, &[1]), [-3.0]);
}

fn rows_with_their_state_and_count_train_on_with_the_same_bits(transport: &str) {
    let cluster = Cluster::start(transport, 3);
    let (client, mut rng) = (cluster.client(), fastrand::Rng::with_seed(2));
    for optimizer in [
        Optimizer::lazy_adam(0.1),
        Optimizer::row_wise_adagrad(0.1),
        Optimizer::sgd(0.1),
    ] {
        let options = TableOptions::new(optimizer);
        let original = client.sparse_table("original", 3, &options).unwrap();
        let copy = client.bounded_table("copy", 8, 3, &options).unwrap();
        for _ in 0..3 {
            original.push(&KEYS, &random_values(&mut rng, 24)).unwrap();
        }
        let stats = &original.stats().unwrap()[0];
        for batch in original.scan().with_state() {
            let batch = batch.unwrap();
            assert_eq!(batch.state.len(), batch.keys.len() * stats.state_len);
            // The last of equal keys wins.
            let after_zeros = |values: &[f32]| [&vec![0.0; values.len()], values].concat();
            copy.assign_with_state(
                &batch.keys.repeat(2),
                &after_zeros(&batch.rows),
                &after_zeros(&batch.state),
            )
            .unwrap();
        }
        copy.set_updates(stats.updates).unwrap();
        let wrong = copy
            .assign_with_state(&[1], &[9.0; 3], &[0.0; 5])
            .unwrap_err();
        assert_error(
            wrong,
            ErrorKind::InvalidArgument,
            &["values of state a row, not 5"],
        );
        let grads = random_values(&mut rng, 24);
        [&original, &copy]
            .iter()
            .for_each(|table| table.push(&KEYS, &grads).unwrap());
        assert_eq!(pull(&copy, &KEYS), pull(&original, &KEYS));
        ["original", "copy"]
            .iter()
            .for_each(|name| client.drop_table(name).unwrap());
    }
}
