//! What a primary may do once it has been replaced without knowing it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use sparsewire_sim::{Fault, Link, Replication, Settings};

use crate::{plain_sgd, pull, start};

#[test]
fn a_client_that_is_cut_off_with_the_old_primary_reads_no_stale_row() {
    let mut simulation = start(Settings {
        servers: 2,
        timeout: Duration::from_secs(60),
        grace: Duration::from_secs(60),
        replication: Some(Replication {
            founders: 2,
            replicas: 2,
            shards: 1,
            drift: 0.1,
            copy_rate: 1 << 20,
        }),
        ..Settings::default()
    });
    let (opened, is_pushed) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
    for is_reader in [true, false] {
        let (opened, is_pushed) = (opened.clone(), is_pushed.clone());
        simulation.spawn("client", move |process| {
            let client = process.connect(None).unwrap();
            let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
            opened.set(opened.get() + 1);
            client.drive(Duration::from_secs(1)).unwrap();
            if !is_reader {
                table.push(&[7], &[-1.0]).unwrap();
                return is_pushed.set(true);
            }
            while !is_pushed.get() {
                client.drive(Duration::from_millis(10)).unwrap();
            }
            assert!(process.now() < Duration::from_secs(15), "no takeover");
            assert_eq!(pull(&table, 7), 1.0);
        });
    }
    simulation.run_until(|| opened.get() == 2);
    let (map, time) = (simulation.map().unwrap(), Duration::from_secs(20));
    let primary = usize::from(map.address(map.shards[0].primary).contains("server-1"));
    let to_the_backup = Link {
        process: Some(0),
        server: Some(1 - primary),
    };
    simulation.inject(Fault::Sever(primary, None, time));
    simulation.inject(Fault::LoseEtcd(Some(primary), time));
    simulation.inject(Fault::Partition(to_the_backup, time));
    simulation.run();
}
