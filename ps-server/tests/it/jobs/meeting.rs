//! The coordinator, as the scheduler of a job that the `DMLC_*` variables describe.

use sparsewire::{Client, ClientConfig, ErrorKind, transport};

use super::*;

#[derive(Clone)]
pub struct Dmlc(Vec<(&'static str, String)>);

impl Dmlc {
    pub fn new(servers: u32, workers: u32) -> Self {
        Self(Vec::new())
            .with("DMLC_NUM_SERVER", servers)
            .with("DMLC_NUM_WORKER", workers)
            .with("DMLC_PS_ROOT_URI", "127.0.0.1")
            .with("DMLC_PS_ROOT_PORT", free_port())
    }

    pub fn with(&self, name: &'static str, value: impl ToString) -> Self {
        Self([&self.0[..], &[(name, value.to_string())]].concat())
    }

    pub fn run(&self, role: &str, program: &[&str]) -> Running {
        Running::start(command(program).envs(self.0.clone()).env("DMLC_ROLE", role))
    }

    pub fn start(&self, role: &str) -> Running {
        match role {
            "worker" => self.run(role, &DOCTOR),
            _ => self.run(role, &[SPARSEWIRE, "role", "--threads", "1"]),
        }
    }

    /// Runs these roles to a good end, and returns their output.
    pub fn complete(&self, roles: &str) -> String {
        let all: Vec<_> = roles.split(' ').map(|role| self.start(role)).collect();
        all.into_iter().map(|each| each.expect_exit(0)).collect()
    }
}

#[test]
fn processes_start_in_any_order_and_a_restart_on_the_same_port_works_at_once() {
    let job = Dmlc::new(2, 2);
    for order in [
        "worker worker server server scheduler",
        "scheduler server server worker worker",
        "server worker scheduler worker server",
    ] {
        assert_job_ran(&job.complete(order), 2, 2);
    }
}

#[test]
fn a_waiting_job_logs_who_is_missing_and_starts_when_they_come() {
    let job = Dmlc::new(1, 2);
    let early = job.start("worker");
    early.expect_lines("waiting for the coordinator at 127.0.0.1:", 1);
    let (scheduler, server) = (job.start("scheduler"), job.start("server"));
    scheduler.expect_lines("waiting for 1 of 2 workers (the others are on ", 1);
    let output = job.complete("worker") + &early.expect_exit(0);
    assert_job_ran(&output, 1, 2);
    scheduler.expect_exit(0);
    server.expect_exit(0);
}

#[test]
fn at_the_first_deadline_everyone_exits_with_the_list() {
    let job = Dmlc::new(2, 3);
    let all = ["scheduler", "server", "worker"].map(|role| job.start(role));
    all[0].expect_lines("and 2 of 3 workers", 1);
    all[0].expect_lines("1 of 2 servers", 1);
    let hasty = job.with("SPARSEWIRE_ROUND_TIMEOUT", 5).start("worker");
    for each in all.into_iter().chain([hasty]) {
        let output = each.expect_exit(1);
        let last = after(&output, "the job did not start within").concat();
        assert_has(&last, "missing 1 of 2 servers");
        assert_has(&last, "and 1 of 3 workers");
    }
}

#[test]
fn without_a_coordinator_the_deadline_names_its_address() {
    let job = Dmlc::new(1, 1).with("SPARSEWIRE_ROUND_TIMEOUT", 0.5);
    for role in ["worker", "server"] {
        let output = job.start(role).expect_exit(1);
        assert_has(&output, "missing the coordinator at 127.0.0.1:");
    }
}

#[test]
fn processes_of_another_job_are_turned_away_and_do_no_harm() {
    let job = Dmlc::new(1, 1).with("SPARSEWIRE_TOKEN", "ours");
    let waiting = ["scheduler", "server"].map(|role| job.start(role));
    for (stranger, words) in [
        (job.with("SPARSEWIRE_TOKEN", "theirs"), "the tokens differ"),
        (job.with("DMLC_NUM_WORKER", 2), "this process was told"),
        (
            job.with("SPARSEWIRE_JOB", "theirs")
                .with("SPARSEWIRE_ROUND_TIMEOUT", 4),
            "the job did not start",
        ),
    ] {
        assert_has(&stranger.start("worker").expect_exit(1), words);
    }
    assert_has(
        &job.start("scheduler").expect_exit(1),
        "If another job has the port",
    );
    let port = &job.0[3].1;
    let config = transport::Config::default().token("ours").timeout(PATIENCE);
    let mut raw = transport::connect(&format!("127.0.0.1:{port}"), &config).unwrap();
    raw.send(b"{not a request").unwrap();
    assert_ne!(
        raw.recv().unwrap_err().kind(),
        transport::ErrorKind::TimedOut
    );

    assert_job_ran(&job.complete("worker"), 1, 1);
    waiting.into_iter().for_each(|each| _ = each.expect_exit(0));
}

#[test]
fn a_death_ends_the_job_and_is_named() {
    if part().is_some() {
        let _client = Client::join(&ClientConfig::from_env().unwrap()).unwrap();
        println!("joined");
        return std::thread::sleep(PATIENCE);
    }
    for (victim, words_said) in [(2, "rank 0 died"), (1, "server 0 on "), (0, "coordinator")] {
        let job = Dmlc::new(1, 1);
        let worker = job.run("worker", &words(&this_test("worker")));
        let mut all = vec![job.start("scheduler"), job.start("server"), worker];
        all[2].expect_lines("joined", 1);
        drop(all.remove(victim));
        let _worker = (victim != 2).then(|| all.pop());
        for each in all {
            assert_has(&each.expect_exit(1), words_said);
        }
    }
}

#[test]
fn an_interrupt_ends_the_wait_for_the_job() {
    if part().is_some() {
        let checks = AtomicU32::new(0);
        let config = ClientConfig::from_env().unwrap();
        let config = config.interrupt(move || checks.fetch_add(1, Ordering::Relaxed) > 10);
        let error = Client::join(&config).unwrap_err();
        return assert_eq!(error.kind(), ErrorKind::Interrupted);
    }
    let job = Dmlc::new(1, 1);
    let interrupted = || {
        job.run("worker", &words(&this_test("worker")))
            .expect_exit(0)
    };
    interrupted();
    let scheduler = job.start("scheduler");
    interrupted();
    // It has given its place up.
    assert_job_ran(&job.complete("server worker"), 1, 1);
    scheduler.expect_exit(0);
}

#[test]
fn a_workers_descendants_get_no_rank() {
    if let Some(part) = part() {
        return launch::play_part_with_descendants(&part);
    }
    let job = Dmlc::new(1, 2);
    let workers = [0, 1].map(|_| job.run("worker", &words(&this_test("worker"))));
    job.complete("scheduler server");
    let output = workers.map(|each| each.expect_exit(0)).concat();
    assert_eq!(after(&output, "checked "), ["0", "1"]);
}

#[test]
fn a_server_advertises_the_host_or_the_interface_that_it_is_told() {
    let job = Dmlc::new(2, 1).with("DMLC_PS_ROOT_URI", "127.0.0.3");
    let servers = [("DMLC_NODE_HOST", "127.0.0.2"), ("DMLC_INTERFACE", "lo")]
        .map(|(name, value)| job.with(name, value).start("server"));
    let output = job.complete("scheduler worker");
    assert_has(&output, " 127.0.0.2:");
    assert_has(&output, " 127.0.0.1:");
    servers.into_iter().for_each(|each| _ = each.expect_exit(0));
}

#[test]
fn a_wrong_variable_is_named() {
    let job = Dmlc::new(1, 1);
    for (name, value, words) in [
        (
            "DMLC_NUM_SERVER",
            "0",
            "DMLC_NUM_SERVER must be a number from 1",
        ),
        (
            "DMLC_NUM_WORKER",
            "many",
            "DMLC_NUM_WORKER must be a number",
        ),
        ("DMLC_PS_ROOT_PORT", "70000", "DMLC_PS_ROOT_PORT must be"),
        ("DMLC_PS_ROOT_URI", "", "needs DMLC_PS_ROOT_URI"),
        (
            "DMLC_INTERFACE",
            "nosuch0",
            "the interfaces with an address are",
        ),
    ] {
        assert_has(&job.with(name, value).start("server").expect_exit(1), words);
    }
    assert_has(&job.start("cook").expect_exit(1), "DMLC_ROLE must be");
    assert_has(
        &job.run("server", &DOCTOR).expect_exit(1),
        "sparsewire role",
    );
}
