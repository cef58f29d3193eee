//! When calls fail, and when they must not.

use std::ops::Range;
use std::time::Duration;

use sparsewire::{Error, ErrorKind, Mode, Result};
use sparsewire_sim::{Fault, Link, Process, Settings};

use crate::{KEYS, plain_sgd, pull, run, start};

const SECOND: Duration = Duration::from_secs(1);
/// A client looks at its deadlines this often, and a server at its own twice as seldom.
const SLICE: Duration = Duration::from_millis(50);

#[track_caller]
fn fails_within<T>(
    process: &Process,
    time: Range<Duration>,
    kind: ErrorKind,
    call: impl FnOnce() -> Result<T>,
) -> Error {
    let start = process.now();
    let error = call().err().expect("the call succeeded");
    let took = process.now() - start;
    assert!(
        error.kind() == kind && time.contains(&took),
        "after {took:?}: {error:?}"
    );
    error
}

fn at(time: Duration) -> Range<Duration> {
    time..time + SLICE * 5
}

#[test]
fn a_killed_server_fails_calls_by_name_after_a_second() {
    run(
        Settings {
            servers: 2,
            workers: Some(2),
            ..Settings::default()
        },
        |process| {
            let client = process.connect(Some(0)).unwrap();
            let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
            let pending = table.push_async(&KEYS, &[1.0; 16]).unwrap();
            process.inject(Fault::CrashServer(1, None));
            let error = fails_within(process, at(SECOND), ErrorKind::Disconnected, || {
                pending.wait()
            });
            assert!(error.to_string().contains("server-1"), "{error}");
            // Later calls try once.
            fails_within(
                process,
                Duration::ZERO..SLICE,
                ErrorKind::Disconnected,
                || table.pull(&KEYS, &mut [0.0; 16]),
            );
            fails_within(process, at(Duration::ZERO), ErrorKind::Disconnected, || {
                client.barrier()
            });
        },
    );
}

#[test]
fn a_stopped_server_times_out_and_its_late_reply_lands_nowhere() {
    let settings = Settings::default();
    run(settings, move |process| {
        let client = process.connect(None).unwrap();
        let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
        table.assign(&[1, 2], &[1.0, 2.0]).unwrap();
        process.inject(Fault::StallServer(0, settings.timeout + SECOND));
        fails_within(process, at(settings.timeout), ErrorKind::TimedOut, || {
            table.pull(&[1], &mut [0.0])
        });
        assert_eq!((pull(&table, 2), client.stats().timeouts), (2.0, 1));
    });
}

#[test]
fn a_silent_partition_gives_an_error_at_the_deadline() {
    let settings = Settings {
        server_timeout: SECOND * 60,
        ..Settings::default()
    };
    run(settings, move |process| {
        let table = process
            .connect(None)
            .unwrap()
            .sparse_table("t", 1, &plain_sgd())
            .unwrap();
        let pending = table.push_async(&[1], &[1.0]).unwrap();
        process.sleep(SECOND);
        process.inject(Fault::Partition(
            Link::default(),
            settings.timeout + SECOND / 2,
        ));
        let late = table.push_async(&[1], &[1.0]).unwrap();
        pending.wait().unwrap();
        fails_within(process, at(settings.timeout), ErrorKind::TimedOut, || {
            late.wait()
        });
        process.sleep(SECOND);
        assert!(
            [-1.0, -2.0].contains(&pull(&table, 1)),
            "a push that timed out may still arrive, once"
        );
    });
}

#[test]
fn a_connection_that_is_dropped_without_a_word_heals_in_a_third_of_the_time_out() {
    let settings = Settings::default();
    run(settings, move |process| {
        let client = process.connect(None).unwrap();
        let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
        for drops in 1..=2 {
            let start = process.now();
            process.inject(Fault::Drop(Link::default()));
            table.push(&[1], &[-1.0]).unwrap();
            assert!(at(settings.timeout / 3).contains(&(process.now() - start)));
            assert_eq!(pull(&table, 1), drops as f32);
        }
        assert_eq!(client.stats().timeouts, 0);
    });
}

#[test]
fn a_patient_client_heals_before_an_impatient_server_gives_it_up() {
    run(
        Settings {
            timeout: SECOND * 600,
            server_timeout: SECOND * 2,
            ..Settings::default()
        },
        |process| {
            let table = process
                .connect(None)
                .unwrap()
                .sparse_table("t", 1, &plain_sgd())
                .unwrap();
            let start = process.now();
            process.inject(Fault::Drop(Link::default()));
            table.push(&[1], &[-1.0]).unwrap();
            assert!(process.now() - start < SECOND * 2);
            assert_eq!(pull(&table, 1), 1.0);
        },
    );
}

#[test]
fn a_dead_worker_fails_the_others_when_its_grace_period_ends() {
    let mut simulation = start(Settings {
        servers: 2,
        workers: Some(2),
        ..Settings::default()
    });
    let victim = simulation.spawn("victim", |process| {
        _ = process.connect(Some(1)).unwrap().drive(SECOND * 100)
    });
    simulation.spawn("survivor", move |process| {
        let client = process.connect(Some(0)).unwrap();
        let table = client
            .sparse_table("t", 1, &plain_sgd().mode(Mode::Sync))
            .unwrap();
        table.push(&KEYS, &[1.0; 16]).unwrap();
        process.inject(Fault::CrashProcess(victim));
        let error = fails_within(process, at(SECOND * 3), ErrorKind::WorkerDied, || {
            table.pull(&KEYS, &mut [0.0; 16])
        });
        assert_eq!(error.ranks(), [1]);
    });
    simulation.run();
}

/// Rank 0 waits for a round that never closes, while another client saves for `busy` of every second.
fn wait_for_a_round_beside_saves(busy: Duration, expected: Range<Duration>) {
    let mut simulation = start(Settings {
        workers: Some(2),
        step_time: SECOND / 10,
        ..Settings::default()
    });
    simulation.spawn("rank 0", move |process| {
        let client = process.connect(Some(0)).unwrap();
        let table = client
            .sparse_table("t", 1, &plain_sgd().mode(Mode::Sync))
            .unwrap();
        table.assign(&[1], &[1.0]).unwrap();
        table.push(&[1], &[1.0]).unwrap();
        let error = fails_within(process, expected, ErrorKind::TimedOut, || {
            table.pull(&[1], &mut [0.0])
        });
        assert_eq!(error.ranks(), [1]);
    });
    simulation.spawn("saver", move |process| {
        let client = process.connect(None).unwrap();
        for second in 1..100 {
            client
                .drive((SECOND * second).saturating_sub(process.now()))
                .unwrap();
            while process.now() < SECOND * second + busy {
                client.save("again").unwrap();
            }
        }
    });
    simulation.run();
}

#[test]
fn a_round_times_out_at_its_deadline_and_names_the_missing_rank() {
    wait_for_a_round_beside_saves(Duration::ZERO, at(Settings::default().round_timeout));
}

#[test]
fn saves_suspend_a_rounds_deadline_but_do_not_restart_it() {
    let timeout = Settings::default().round_timeout;
    wait_for_a_round_beside_saves(SECOND / 2, timeout * 11 / 10..timeout * 3);
}
