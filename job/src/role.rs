//! The server and scheduler roles of a job that the `DMLC_*` variables describe.

use std::time::Duration;

use crate::Role;
use crate::deadline::{Deadline, Interrupt, TICK};
use crate::env::{Job, Variables};
use crate::meeting::{Attendee, Kind, Meeting, Member};
use sparsewire_protocol::{Error, ErrorKind, Result};

use crate::address::Endpoint;
use crate::coordinator::Coordinator;
use crate::invalid;
use sparsewire_transport::Config;

/// What a job decides of one of its servers.
pub struct Assignment {
    /// Where it listens.
    pub listen: String,
    /// The job's id.
    pub job: String,
    /// The number of workers.
    pub workers: u32,
    /// The transports and the job's token.
    pub transport: Config,
}

/// A server that runs until it is dropped.
pub trait Server {
    /// The address that it has bound.
    fn address(&self) -> &str;
    /// Waits up to `timeout` for every worker to leave, and returns whether they have.
    fn wait_for_workers(&self, timeout: Duration) -> Result<bool>;
    /// How long a client whose connection broke has to resume.
    fn grace(&self) -> Duration;
    /// Makes it the first of the job's `servers`, which restores and saves for all. No worker has begun.
    fn lead(&mut self, servers: Vec<String>, interrupt: Option<Interrupt>) -> Result<()>;
    /// The job has started, with this first server.
    fn begin(&mut self, first: &str) -> Result<()>;
    /// Whether [`finish`](Self::finish) saves.
    fn saves_on_exit(&self) -> bool;
    /// Ends a server whose job had begun.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Starts a server.
pub type Serve<'a> = &'a dyn Fn(Assignment) -> Result<Box<dyn Server>>;

/// Plays the role in `DMLC_ROLE`, `server` or `scheduler`, until the last worker has left.
pub fn play(transport: &Config, start: Serve<'_>) -> Result<()> {
    let variables = Variables::of_process();
    let deadline = Deadline::new(crate::deadline::timeout_from_env()?, None);
    let transport = variables.with_token(transport.clone());
    match Job::find(&variables)? {
        Some(Job::Dmlc(meeting, Role::Scheduler)) => {
            Coordinator::start(&meeting, &transport, &deadline)?.finish(None)
        }
        Some(Job::Dmlc(meeting, Role::Server)) => {
            let (mut server, member) =
                start_server(start, &transport, &meeting, None, &variables, &deadline)?;
            let mut attendee = attend(&mut *server, &meeting, &member, &transport, &deadline)?;
            let outcome = serve(&*server, &mut attendee);
            let outcome = first_failure(outcome, server.finish());
            attendee.leave(&outcome);
            outcome
        }
        _ => Err(invalid(
            "this process has no role to play: DMLC_ROLE must be server or scheduler",
        )),
    }
}

/// Starts a server for `meeting`, and says how it is to be presented there.
pub(crate) fn start_server(
    start: Serve<'_>,
    transport: &Config,
    meeting: &Meeting,
    index: Option<u32>,
    variables: &Variables,
    deadline: &Deadline,
) -> Result<(Box<dyn Server>, Member)> {
    meeting.transport(transport)?;
    let endpoint = Endpoint::choose(meeting, variables, deadline)?;
    crate::resources::raise_descriptor_limit();
    let server = start(Assignment {
        listen: endpoint.listen(),
        job: meeting.job.clone(),
        workers: meeting.shape.workers,
        transport: transport.clone(),
    })?;
    let mut member = Member::new(Kind::Server, index);
    member.addresses = vec![endpoint.advertise(server.address())?];
    member.prepares = true;
    Ok((server, member))
}

/// Waits for the job to start, and has the server restore first if it is the one to.
pub(crate) fn attend(
    server: &mut dyn Server,
    meeting: &Meeting,
    member: &Member,
    transport: &Config,
    deadline: &Deadline,
) -> Result<Attendee> {
    let mut lead = |servers| server.lead(servers, deadline.interrupt());
    let (attendee, start) = meeting.attend_preparing(member, transport, deadline, &mut lead)?;
    if let Some(first) = start.servers.first() {
        server.begin(first)?;
    }
    Ok(attendee)
}

/// How the job went, or else its last save. Neither failure goes unsaid.
pub(crate) fn first_failure(job: Result<()>, save: Result<()>) -> Result<()> {
    if let (Err(_), Err(error)) = (&job, &save) {
        tracing::error!("{error}");
    }
    job.and(save)
}

fn serve(server: &dyn Server, attendee: &mut Attendee) -> Result<()> {
    while !server.wait_for_workers(Duration::ZERO)? {
        // The workers' processes can end before this server has counted them as dead.
        let settling = server.grace() + Duration::from_secs(5);
        if attendee.has_ended(TICK)? && !server.wait_for_workers(settling)? {
            let message = "the workers have ended, and some of them never reached this server";
            return Err(Error::new(ErrorKind::WorkerDied, message));
        }
    }
    Ok(())
}
