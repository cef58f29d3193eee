//! A worker's way into its job.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use sparsewire_transport::Config;

use crate::Role;
use crate::deadline::Deadline;
use crate::env::{Job, Listed, Place, Variables};
use crate::lineage::{self, Mark};
use crate::meeting::{Attendee, Kind, Meeting, Member, Request, Start};
use crate::pods;
use sparsewire_protocol::{Error, Result};

const NO_JOB: &str = "there is no job to join: start this program with `sparsewire launch -- PROGRAM`, \
    or run `sparsewire serve` and put its address in SPARSEWIRE_SERVERS";
const NO_SERVER: &str = "torchrun starts no servers: put `sparsewire launch --` before it, \
    or join with `sparsewire_server::job::connect`";

/// Starts a node's server under `torchrun`. The result is called once the job has started; if it
/// is dropped instead, the server ends.
pub type StartServer<'a> = &'a dyn Fn(&Config, &Deadline) -> Result<Box<dyn FnOnce()>>;

/// This process's place in a job. It is kept, so that the process can close a client and join
/// again, and so that the coordinator and descendants see the process for as long as it lives.
struct Membership {
    key: String,
    pid: u32,
    _mark: Mark,
    meeting: Option<(Attendee, Start)>,
}

static MEMBERSHIP: Mutex<Option<Membership>> = Mutex::new(None);

fn with_membership<T>(act: impl FnOnce(&mut Option<Membership>) -> T) -> T {
    act(&mut MEMBERSHIP.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Whether this process is the worker that `key` describes, and not one of its descendants.
fn become_worker(key: &str) -> Result<bool> {
    let pid = std::process::id();
    let holder = with_membership(|held| held.as_ref().filter(|m| m.key == key).map(|m| m.pid));
    if let Some(holder) = holder {
        return Ok(holder == pid);
    }
    if lineage::descends_from_worker(key) {
        return Ok(false);
    }
    let new = Membership {
        key: key.to_owned(),
        pid,
        _mark: Mark::new(key)?,
        meeting: None,
    };
    with_membership(|held| match held {
        // Another thread was quicker.
        Some(old) if old.key == key => {}
        _ => *held = Some(new),
    });
    Ok(true)
}

/// What the coordinator told this process, if that job still runs.
fn earlier_start() -> Option<Start> {
    with_membership(|held| {
        let (attendee, start) = held.as_mut()?.meeting.as_mut()?;
        matches!(attendee.has_ended(Duration::ZERO), Ok(false)).then(|| start.clone())
    })
}

/// Tells the coordinator that this worker has ended, though its process has not.
pub(crate) fn report_end() {
    with_membership(|held| {
        if let Some((attendee, _)) = held.as_mut().and_then(|it| it.meeting.as_mut()) {
            attendee.tell(&Request::Done);
        }
    });
}

/// The settings that a client connects with.
#[derive(Clone)]
pub struct Settings {
    /// The servers, the job's id, the rank and the number of workers.
    pub listed: Listed,
    /// The transports, the token and the time-out.
    pub transport: Config,
}

/// Fills in what `settings` lack from the job that the environment describes, unless they list other
/// servers. With `start_server` it also works under a bare `torchrun`.
pub fn find(
    mut settings: Settings,
    deadline: &Deadline,
    start_server: Option<StartServer<'_>>,
) -> Result<Settings> {
    let variables = Variables::of_process();
    let Settings {
        listed: given,
        transport,
    } = &mut settings;
    if !given.servers.is_empty() && given.servers != variables.servers() {
        return Ok(settings);
    }
    let job = Job::find(&variables)?.ok_or_else(|| Error::invalid(NO_JOB))?;
    *transport = variables.with_token(transport.clone());
    let key = format!("{job:?}");
    let found = match job {
        Job::Listed(mut listed) => {
            if listed.rank.is_some() && !become_worker(&key)? {
                listed.rank = None;
            }
            listed
        }
        Job::Dmlc(meeting, Role::Worker) => {
            meet(&key, meeting, transport, deadline, given.rank, None)?
        }
        Job::Dmlc(_, role) => {
            return Err(Error::invalid(format!(
                "DMLC_ROLE is {role}, and only a worker joins with a client: run `sparsewire role` in this process's place"
            )));
        }
        Job::Torchrun(mut meeting, place) => {
            pods::adjust(&mut meeting, place, &variables, transport, deadline)?;
            let refuse = |_: &Config, _: &Deadline| Err(Error::invalid(NO_SERVER));
            let server = match start_server {
                Some(start) => (start, Some(place)),
                None => (&refuse as StartServer<'_>, None),
            };
            meet(
                &key,
                meeting,
                transport,
                deadline,
                Some(place.rank),
                Some(server),
            )?
        }
    };
    given.servers = found.servers;
    given.id = given.id.take().or(found.id);
    given.rank = given.rank.or(found.rank);
    given.workers = given.workers.or(found.workers);
    Ok(settings)
}

/// `server` is called if this process is the one at its place to start a server, or if it has no place.
fn meet(
    key: &str,
    meeting: Meeting,
    transport: &Config,
    deadline: &Deadline,
    rank: Option<u32>,
    server: Option<(StartServer<'_>, Option<Place>)>,
) -> Result<Listed> {
    let attend = |member| meeting.attend(&member, transport, deadline);
    let is_worker = become_worker(key)?;
    let start = if !is_worker {
        attend(Member::new(Kind::Observer, None))?.1
    } else if let Some(start) = earlier_start() {
        start
    } else {
        meeting.transport(transport)?;
        let claim = match server {
            Some((_, Some(place))) => pods::claim_server(&meeting, place, deadline)?,
            _ => Some(pods::Claim::default()),
        };
        let server = server.filter(|_| claim.is_some());
        let server = server
            .map(|(start, _)| start(transport, deadline))
            .transpose()?;
        let (attendee, start) = attend(Member {
            has_server: server.is_some(),
            ..Member::new(Kind::Worker, rank)
        })?;
        server.into_iter().for_each(|confirm| confirm());
        with_membership(|held| {
            if let Some(membership) = held {
                membership.meeting = Some((attendee, start.clone()));
            }
        });
        start
    };
    Ok(Listed {
        servers: start.servers,
        id: Some(meeting.job),
        rank: is_worker.then_some(start.rank),
        workers: Some(start.workers),
    })
}
