//! The job's processes: copies of this program that report to it, and never outlive it.
//!
//! A child writes [`Event`]s to its standard output, one a line. It exits when its standard input
//! closes, which the kernel sees to however the parent ends.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use crate::worker::Report;

/// As long as a barrier waits. Reading a large file is the longest that a healthy job is silent.
const SILENCE_LIMIT: Duration = Duration::from_secs(30 * 60);

/// What a child tells its parent.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Listening(String),
    /// A worker has its data, and will train on this many samples over all epochs.
    Ready {
        samples: u64,
    },
    /// A worker has trained on this many more samples, at this mean loss.
    Trained {
        samples: u64,
        loss: f64,
    },
    Finished(Box<Report>),
    Failed(String),
}

impl Event {
    pub fn send(&self) -> Result<()> {
        Ok(writeln!(io::stdout(), "{}", serde_json::to_string(self)?)?)
    }
}

/// Runs a child's part, and passes its error to the parent.
pub fn as_child(part: impl FnOnce() -> Result<()>) -> ExitCode {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    let Err(error) = part() else {
        return ExitCode::SUCCESS;
    };
    // If this fails, the parent is gone and there is no one to tell.
    let _ = Event::Failed(format!("{error:#}")).send();
    ExitCode::FAILURE
}

/// A child's place in the job, and its next line, or none at the end of its output.
type Line = (usize, Option<String>);

/// The parent's side. Dropping it ends the children.
pub struct Job {
    /// Keeps other users of this machine out of the servers.
    token: String,
    children: Vec<(String, Child)>,
    sender: Sender<Line>,
    lines: Receiver<Line>,
}

impl Job {
    pub fn new() -> Result<Self> {
        let random = || getrandom::u64().map_err(|error| anyhow!("cannot make a token: {error}"));
        let token = format!("{:016x}{:016x}", random()?, random()?);
        let (sender, lines) = channel();
        Ok(Self {
            token,
            children: Vec::new(),
            sender,
            lines,
        })
    }

    /// Runs this program again, with `role` before its own arguments.
    pub fn start(&mut self, name: String, role: &[&str], servers: &[String]) -> Result<()> {
        let mut child = Command::new(env::current_exe()?)
            .args(role)
            .args(env::args_os().skip(1))
            .env("SPARSEWIRE_TOKEN", &self.token)
            .env("SPARSEWIRE_SERVERS", servers.join(","))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (index, sender) = (self.children.len(), self.sender.clone());
        self.children.push((name, child));
        thread::spawn(move || {
            let lines = output.lines().map_while(Result::ok).map(Some).chain([None]);
            lines
                .map(|line| (index, line))
                .try_for_each(|line| sender.send(line))
        });
        Ok(())
    }

    /// The next event. A child's failure or death is an error that names it.
    pub fn next_event(&mut self) -> Result<Event> {
        loop {
            let Ok((index, line)) = self.lines.recv_timeout(SILENCE_LIMIT) else {
                bail!("no word for 30 minutes from {}", self.running().join(", "));
            };
            let (name, child) = &mut self.children[index];
            if let Some(line) = line {
                return match serde_json::from_str(&line) {
                    Ok(Event::Failed(cause)) => bail!("{name}: {cause}"),
                    event => event.with_context(|| format!("{name} wrote `{line}`")),
                };
            }
            // `wait` would close the child's input, and the child take that for our end.
            let _input = child.stdin.take();
            let status = child.wait()?;
            if !status.success() {
                bail!("{name} (process {}) died: {status}", child.id());
            }
        }
    }

    fn running(&self) -> Vec<&str> {
        let running = self
            .children
            .iter()
            .filter(|(_, child)| child.stdin.is_some());
        running.map(|(name, _)| name.as_str()).collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Workers first, so that none sees its server go.
        for (_, child) in self.children.iter_mut().rev() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
