//! Launchers that are tasks of `srun` or `mpirun`, given the variables that those set.
//! `scripts/test-launchers` tries the real programs.

use super::*;

/// A job's id that no other test has, as the port is derived from it.
pub fn job_id() -> String {
    format!("{}{}", std::process::id(), free_port())
}

pub fn srun(job: &str, task: u32, tasks: u32, mut launch: Command) -> Command {
    launch
        .env("SLURM_JOB_ID", job)
        .env("SLURM_STEP_ID", "0")
        .env("SLURM_PROCID", task.to_string())
        .env("SLURM_STEP_NUM_TASKS", tasks.to_string())
        .env("SLURM_STEP_NUM_NODES", tasks.to_string())
        .env("SLURM_STEP_NODELIST", "127.0.0.[1-3]");
    launch
}

#[test]
fn counts_are_per_node_and_two_jobs_on_one_host_stay_apart() {
    let (slurm, mpi) = (job_id(), job_id());
    let slurm = [1, 0].map(|task| {
        let node = launch(&format!("--servers 2 --workers {}", task + 1), &DOCTOR);
        Running::start(&mut srun(&slurm, task, 2, node))
    });
    let mpi = ["0", "1"].map(|task| {
        Running::start(
            launch("--workers 2", &DOCTOR)
                .env("PMIX_NAMESPACE", &mpi)
                .env("OMPI_COMM_WORLD_RANK", task)
                .env("OMPI_COMM_WORLD_SIZE", "2")
                .env("OMPI_COMM_WORLD_LOCAL_SIZE", "2"),
        )
    });
    let slurm = slurm.map(|node| node.expect_exit(0));
    assert_eq!(after(&slurm[0], "  rank "), ["1 of 3", "2 of 3"]);
    assert_job_ran(&slurm.concat(), 4, 3);
    assert_job_ran(&mpi.map(|node| node.expect_exit(0)).concat(), 2, 4);
}

#[test]
fn a_batch_script_without_srun_is_one_machine() {
    let mut batch = srun("1", 0, 2, launch("", &DOCTOR));
    let output = Running::start(batch.env_remove("SLURM_STEP_ID")).expect_exit(0);
    assert_job_ran(&output, 1, 1);
}

#[test]
fn a_nodes_servers_outlive_the_workers_of_other_nodes() {
    // Rank 0 ends at once. Rank 1 asks both servers once it is told to.
    let script = "[ $SPARSEWIRE_RANK = 0 ] && { echo pid $$; exit; }
        trap 'for s in $(echo $SPARSEWIRE_SERVERS | tr , \" \"); do $0 stats $s || exit; done; exit 0' USR1
        echo ready; while :; do sleep 0.1; done";
    let job = job_id();
    let nodes = [0, 1].map(|task| {
        let node = launch("", &["sh", "-c", script, SPARSEWIRE]);
        Running::start(&mut srun(&job, task, 2, node))
    });
    expect_gone(&[nodes[0].expect_lines("pid ", 1)[0].parse().unwrap()]);
    nodes[1].expect_lines("ready", 1);
    signal(nodes[1].id(), Signal::USR1);
    nodes.into_iter().for_each(|node| _ = node.expect_exit(0));
}

#[test]
fn a_failure_on_one_node_stops_the_others() {
    let script = "[ $SPARSEWIRE_RANK = 1 ] && exit 7; exec sleep 600";
    let job = job_id();
    let [first, failing, last] = [0, 1, 2]
        .map(|task| Running::start(&mut srun(&job, task, 3, launch("", &["sh", "-c", script]))));
    failing.expect_exit(7);
    for node in [first, last] {
        let output = node.expect_exit(1);
        assert_has(&output, "node 1 on ");
        assert_has(&output, "exited with status 7");
    }
}

#[test]
fn the_death_of_a_launcher_stops_the_others() {
    for (victim, words) in [
        (0, "lost the job's coordinator"),
        (1, "died while the job ran"),
    ] {
        let job = job_id();
        let program = ["sh", "-c", "echo ready; exec sleep 600"];
        let start = |task| Running::start(&mut srun(&job, task, 2, launch("", &program)));
        let mut nodes = vec![start(0), start(1)];
        nodes
            .iter()
            .for_each(|node| _ = node.expect_lines("ready", 1));
        drop(nodes.remove(victim));
        assert_has(&nodes.remove(0).expect_exit(1), words);
    }
}

#[test]
fn missing_nodes_are_listed_and_a_signal_ends_the_wait() {
    let job = job_id();
    let start = |task, options| Running::start(&mut srun(&job, task, 4, launch(options, &DOCTOR)));
    let (first, third) = (start(0, ""), start(2, ""));
    first.expect_lines("waiting for 2 of 4 nodes (ranks 1, 3)", 1);
    assert_has(&start(2, "").expect_exit(1), "node 2 is taken");
    signal(third.id(), Signal::TERM);
    assert_has(&third.expect_exit(143), "stopped by SIGTERM");
    // A node whose server cannot start does not leave the rest waiting.
    start(1, "--threads 0").expect_exit(1);
    assert_has(&first.expect_exit(1), "node 1 on ");
}

#[test]
fn workers_get_the_variables_of_torchrun() {
    let script = "echo place $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE \
        ${OMP_NUM_THREADS-all}; echo store $MASTER_ADDR:$MASTER_PORT";
    let job = job_id();
    let nodes = [0, 1].map(|task| {
        let node = launch(&format!("--workers {}", task + 1), &["sh", "-c", script]);
        Running::start(&mut srun(&job, task, 2, node))
    });
    let output = nodes.map(|node| node.expect_exit(0)).concat();
    let places = ["0/3 0/1 0/2 all", "1/3 0/2 1/2 1", "2/3 1/2 1/2 1"];
    assert_eq!(after(&output, "place "), places);
    let stores = after(&output, "store ");
    assert_eq!(stores, [stores[0].as_str(); 3]);
    assert!(stores[0].parse::<std::net::SocketAddr>().is_ok());

    let run = |options, variables: [(&str, &str); 2]| {
        Running::start(launch(options, &["sh", "-c", script]).envs(variables)).expect_exit(0)
    };
    let chosen = run(
        "--workers 2",
        [("OMP_NUM_THREADS", "4"), ("MASTER_PORT", "7")],
    );
    assert_has(&chosen, "place 1/2 1/2 0/1 4\n");
    assert_has(&chosen, "store 127.0.0.1:7\n");
    assert_has(
        &run("", [("RANK", "4"), ("WORLD_SIZE", "5")]),
        "place 4/5 / / all\n",
    );
}

#[test]
fn a_standalone_launch_waits_for_no_other_task() {
    let mut task = srun(&job_id(), 1, 2, launch("--standalone", &DOCTOR));
    assert_job_ran(&Running::start(&mut task).expect_exit(0), 1, 1);
}
