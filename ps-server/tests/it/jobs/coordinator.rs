//! The coordinator's port: who may come to it, how many at once, and what a lost host does.

use std::io::Write;

use rustix::process::{Resource, getrlimit, setrlimit};
use sparsewire::{Client, ClientConfig, Mode, Reduce, transport};
use sparsewire_job::deadline::Deadline;
use sparsewire_job::meeting::{Kind, Meeting, Member, Reply, Request, Shape};
use sparsewire_protocol::{from_json, to_json};

use super::meeting::Dmlc;
use super::*;
use crate::access::{as_nobody, assert_refused};
use crate::sparse::plain_sgd;
use crate::stage::alone;
use crate::support::pull;

/// A job for processes, and the same for members that the test plays itself.
fn job(servers: u32, workers: u32) -> (Dmlc, Meeting) {
    let port = free_port();
    let shape = Shape {
        servers,
        workers,
        nodes: 0,
    };
    (
        Dmlc::new(servers, workers).with("DMLC_PS_ROOT_PORT", port),
        Meeting::new(format!("dmlc-{port}"), "127.0.0.1", port, shape),
    )
}

fn settings() -> (transport::Config, Deadline) {
    let patience = Deadline::new(PATIENCE, None);
    (transport::Config::default().timeout(PATIENCE), patience)
}

#[test]
fn a_worker_of_the_next_job_that_reaches_the_last_jobs_coordinator_is_told_to_try_again() {
    let ((job, meeting), (config, patience)) = (job(1, 1), settings());
    let scheduler = job.start("scheduler");
    let (mut server, worker) = (
        Member::new(Kind::Server, None),
        Member::new(Kind::Worker, None),
    );
    server.addresses = vec!["127.0.0.1:1".into()];
    let attend = |member| meeting.attend(member, &config, &patience).unwrap().0;
    let (mut servers_seat, workers_seat) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| attend(&worker));
        (attend(&server), theirs.join().unwrap())
    });

    // It connects just before the job ends, and registers just after.
    let mut early = transport::connect(&format!("127.0.0.1:{}", meeting.port), &config).unwrap();
    let register = |job: &str| Request::Register {
        job: job.into(),
        shape: meeting.shape,
        member: worker.clone(),
        patience_ms: u64::MAX,
    };
    let mut ask = |request: Request| -> Reply {
        early.send(&to_json(&request)).unwrap();
        from_json(&early.recv().unwrap()).unwrap()
    };
    // An answer shows that the coordinator has taken the connection over from its listener.
    assert!(matches!(ask(register("another")), Reply::OtherJob(_)));
    drop(workers_seat);
    assert!(servers_seat.has_ended(PATIENCE).unwrap());
    let reply = ask(register(&meeting.job));
    assert!(matches!(reply, Reply::End), "{reply:?}");

    // The old coordinator still waits for its server, and has freed the port.
    assert_job_ran(&job.complete("worker scheduler server"), 1, 1);
    servers_seat.leave(&Ok(()));
    scheduler.expect_exit(0);
}

#[test]
#[ignore = "needs root"]
fn needs_root_another_user_cannot_join_a_job_without_a_token() {
    let ((job, meeting), (config, patience)) = (job(1, 1), settings());
    let waiting = ["scheduler", "server"].map(|role| job.start(role));
    let worker = Member::new(Kind::Worker, None);
    if let Some(outcome) = as_nobody(|| meeting.attend(&worker, &config, &patience)) {
        assert_refused(&outcome.unwrap_err(), "another user");
    }
    assert_job_ran(&job.complete("worker"), 1, 1);
    waiting.into_iter().for_each(|each| _ = each.expect_exit(0));
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_a_job_whose_network_goes_silent_ends_in_about_the_time_out() {
    alone(&["unshare", "--map-root-user", "--net"], || {
        let loopback = |state| {
            let line = format!("PATH=$PATH:/usr/sbin:/sbin ip link set lo {state}");
            Running::start(&mut command(&["sh", "-c", &line])).expect_exit(0);
        };
        loopback("up");
        let ((job, meeting), (config, patience)) = (job(1, 1), settings());
        let job = job.with("SPARSEWIRE_TIMEOUT", 3);
        let [scheduler, server] = ["scheduler", "server"].map(|role| job.start(role));
        let worker = Member::new(Kind::Worker, None);
        let _seat = meeting.attend(&worker, &config, &patience).unwrap();
        loopback("down");
        let since = Instant::now();
        assert_has(&scheduler.expect_exit(1), "died while the job ran");
        assert_has(&server.expect_exit(1), "coordinator");
        assert!(since.elapsed() < Duration::from_secs(40));
    });
}

#[test]
fn a_thousand_workers_that_start_together_all_get_in() {
    const WORKERS: u32 = 1000;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if limit.maximum < Some(12_000) {
        let message = "SKIPPED a thousand workers: they need a hard `ulimit -n` of 12,000";
        return writeln!(std::io::stderr(), "{message}").unwrap();
    }
    alone(&[], || {
        setrlimit(Resource::Nofile, limit).unwrap();
        let ((job, meeting), (config, patience)) = (job(2, WORKERS), settings());
        // The usual soft limit is about the number of workers, and this is well below it.
        let role = r#"ulimit -Sn 256 && exec "$0" role --threads 1"#;
        let roles = ["scheduler", "server", "server"];
        let roles = roles.map(|name| job.run(name, &["sh", "-c", role, SPARSEWIRE]));
        let together = std::sync::Barrier::new(WORKERS as usize);
        let work = || {
            together.wait();
            let member = Member::new(Kind::Worker, None);
            let (_seat, start) = meeting.attend(&member, &config, &patience).unwrap();
            let transport = config.clone().ring_bytes(16 << 10);
            let transport = transport.transports(["tcp", "shm"][start.rank as usize % 2]);
            let config = ClientConfig::default()
                .servers(&start.servers)
                .transport(transport.unwrap().spin(transport::Spin::Never))
                .mapped_reads(false)
                .round_timeout(PATIENCE);
            let client = Client::connect(&config.rank(start.rank)).unwrap();
            let options = plain_sgd().mode(Mode::Sync).reduce(Reduce::Sum);
            let table = client.sparse_table("count", 1, &options).unwrap();
            table.push(&[1], &[-1.0]).unwrap();
            assert_eq!(pull(&table, &[1]), [WORKERS as f32]);
        };
        std::thread::scope(|scope| (0..WORKERS).for_each(|_| _ = scope.spawn(work)));
        roles.into_iter().for_each(|each| _ = each.expect_exit(0));
    });
}
