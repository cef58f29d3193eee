//! The job's processes: copies of this program, which [`Launch`] starts and never leaves behind.
//!
//! A worker writes [`Event`]s to its standard output, one a line.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, channel};
use std::{env, thread};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sparsewire_server::job::{Launch, Source};

use crate::Args;
use crate::worker::Report;

/// As the first argument, it makes this program the `sparsewire` command.
pub const AS_SPARSEWIRE: &str = "--as-sparsewire";

/// What a worker tells its parent.
#[derive(Serialize, Deserialize)]
pub enum Event {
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

/// Passes a worker's error to the parent.
pub fn report(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    // If this fails, the parent is gone and there is no one to tell.
    let _ = Event::Failed(format!("{error:#}")).send();
    ExitCode::FAILURE
}

/// Runs the job, while `follow` reads the workers' events until there are no more.
pub fn run<T: Send>(
    args: &Args,
    follow: impl FnOnce(Receiver<(Source, Event)>) -> Result<T> + Send,
) -> Result<T> {
    let myself = OsString::from(env::current_exe()?);
    let (sender, events) = channel();
    let mut launch = Launch::new([myself.clone(), AS_SPARSEWIRE.into()])
        .servers(args.servers)
        .workers(args.workers)
        .standalone(true)
        .on_output(move |line| match serde_json::from_slice(line.bytes) {
            Ok(event) if !line.is_stderr => _ = sender.send((line.source, event)),
            _ => line.print(),
        });
    if let Some(list) = &args.transport {
        launch = launch.transports(list);
    }
    let worker = [myself, "--worker".into()].into_iter();
    thread::scope(|scope| {
        let follower = scope.spawn(|| follow(events));
        let status = launch.run(worker.chain(env::args_os().skip(1)));
        drop(launch);
        let followed = follower.join().expect("following does not panic")?;
        ensure!(status? == 0, "the job failed");
        Ok(followed)
    })
}
