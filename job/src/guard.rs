//! The guard: a process that outlives its launcher by a moment, and ends what is left of the job.
//!
//! The launcher writes each child's session id to the guard's stdin, whose end, by whatever cause,
//! sets it off. A descendant that has left its session, as `torchrun`'s workers do, is known by a
//! variable that only this launch's processes inherit.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use sparsewire_protocol::Result;

use crate::child;

/// Holds a random id of one launch.
pub(crate) const MARK: &str = "SPARSEWIRE_LAUNCH";
/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// A process that is stuck in the kernel cannot be killed, and is given up after this long.
const PATIENCE: Duration = Duration::from_secs(10);

/// The launcher's side. Dropping it ends every process of the launch, and waits for that.
pub(crate) struct Guard {
    process: Child,
    id: String,
    sessions: Vec<i32>,
}

impl Guard {
    pub fn start(cli: &[OsString], id: &str) -> Result<Self> {
        let mut command = child::command(cli)?;
        command.args(["launch-guard", id]);
        command.stdin(Stdio::piped()).stdout(Stdio::null());
        child::detach(&mut command, false);
        let process = command.spawn();
        Ok(Self {
            process: process.map_err(|cause| child::cannot_run(&command, &cause))?,
            id: id.to_owned(),
            sessions: Vec::new(),
        })
    }

    pub fn watch(&mut self, session: Pid) {
        self.sessions.push(session.as_raw_pid());
        if let Some(stdin) = &mut self.process.stdin {
            _ = stdin.write_all(format!("{}\n", session.as_raw_pid()).as_bytes());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // A launcher that lives does the work itself, in case the guard does not.
        sweep(&self.id, &self.sessions);
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// The guard's side.
pub fn run(id: &str) -> Result<u8> {
    child::outlast_signals()?;
    let lines = std::io::stdin().lines().map_while(Result::ok);
    let sessions: Vec<i32> = lines.filter_map(|line| line.parse().ok()).collect();
    sweep(id, &sessions);
    Ok(0)
}

fn sweep(id: &str, sessions: &[i32]) {
    let mark = format!("{MARK}={id}");
    let since = Instant::now();
    let mut is_first = true;
    while since.elapsed() < PATIENCE {
        let left = survivors(mark.as_bytes(), sessions);
        if left.is_empty() {
            return;
        }
        for pid in left {
            if is_first {
                _ = kill_process(pid, Signal::TERM);
            } else if since.elapsed() >= GRACE {
                _ = kill_process(pid, Signal::KILL);
            }
        }
        is_first = false;
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn survivors(mark: &[u8], sessions: &[i32]) -> Vec<Pid> {
    let belongs = |pid: i32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let (state, session) = (fields.next()?, fields.nth(2)?.parse().ok()?);
        if matches!(state, "Z" | "X") {
            return Some(false);
        }
        if sessions.contains(&session) {
            return Some(true);
        }
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        Some(environment.split(|&byte| byte == 0).any(|v| v == mark))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&pid| belongs(pid) == Some(true))
        .filter_map(Pid::from_raw)
        .collect()
}
