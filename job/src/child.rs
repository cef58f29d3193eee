//! A launcher's child: a process in a session of its own, so that it can be signalled together with
//! whatever it starts.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fmt, io};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use sparsewire_protocol::{Error, Result};

use crate::{failed, invalid};

/// The signals that a launcher passes on to its workers.
pub(crate) const FORWARDED: [i32; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

/// Keeps the [`FORWARDED`] signals from ending this process.
pub(crate) fn outlast_signals() -> Result<()> {
    for signal in FORWARDED {
        signal_hook::flag::register(signal, Default::default())
            .map_err(|cause| failed("cannot handle signals", cause))?;
    }
    Ok(())
}

/// A program and its arguments.
pub fn command(words: &[OsString]) -> Result<Command> {
    let (program, args) = words
        .split_first()
        .ok_or_else(|| invalid("the command to run is empty"))?;
    let mut command = Command::new(program);
    command.args(args);
    Ok(command)
}

pub(crate) fn cannot_run(command: &Command, cause: &io::Error) -> Error {
    failed(
        format_args!("cannot run {:?}", command.get_program()),
        cause,
    )
}

/// Gives the process a session of its own, where it can still read a terminal that it inherits.
/// With `follows_parent`, it also gets SIGTERM when the thread that starts it ends.
pub(crate) fn detach(command: &mut Command, follows_parent: bool) {
    let parent = process::getpid();
    let prepare = move || {
        process::setsid()?;
        if follows_parent {
            process::set_parent_process_death_signal(Some(Signal::TERM))?;
            if process::getppid() != Some(parent) {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(u8),
    Signal(i32),
}

impl Exit {
    /// Waits for a child's end, but does not reap it: its group's id must not be given to another
    /// process while it may still be signalled.
    pub fn wait(pid: Pid) -> Self {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = rustix::io::retry_on_intr(|| process::waitid(WaitId::Pid(pid), options));
        let status = status.ok().flatten();
        match status.and_then(|status| status.terminating_signal()) {
            Some(signal) => Self::Signal(signal),
            None => Self::Code(status.and_then(|s| s.exit_status()).unwrap_or(1) as u8),
        }
    }

    /// As a shell reports it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => match signal_hook::low_level::signal_name(signal) {
                Some(name) => write!(f, "was killed by {name}"),
                None => write!(f, "was killed by signal {signal}"),
            },
        }
    }
}
