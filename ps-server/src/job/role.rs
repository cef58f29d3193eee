//! The server and scheduler roles of a job that the `DMLC_*` variables describe.

use std::time::Duration;

use sparsewire::job::Role;
use sparsewire::job::env::{Job, Variables};
use sparsewire::job::meeting::{Kind, Meeting, Member, Seat};
use sparsewire::job::patience::{Patience, TICK};
use sparsewire::{ClientConfig, Error, ErrorKind, Result};

use super::address::Endpoint;
use super::coordinator::Coordinator;
use super::invalid;
use crate::{Server, ServerConfig};

/// Plays the role in `DMLC_ROLE`, `server` or `scheduler`, and returns when the last worker has
/// left and running saves have finished.
///
/// The job decides the address, the id and the number of workers; the rest comes from `config`. It
/// fails if the job does not start within `SPARSEWIRE_ROUND_TIMEOUT`, or if a worker or a server
/// died. The [module's page](super) has an example.
pub fn run_server(config: &ServerConfig) -> Result<()> {
    let variables = Variables::of_process();
    let patience = Patience::new(&ClientConfig::from_env()?);
    let mut config = config.clone();
    if config.transport.get_token().is_none()
        && let Some(token) = variables.text("SPARSEWIRE_TOKEN")
    {
        config.transport = config.transport.token(token);
    }
    match Job::find(&variables)? {
        Some(Job::Dmlc(meeting, Role::Scheduler)) => {
            Coordinator::start(&meeting, &config.transport, &patience)?.finish(None)
        }
        Some(Job::Dmlc(meeting, Role::Server)) => {
            let (server, member) = start_server(&config, &meeting, None, &variables, &patience)?;
            let (mut seat, _) = meeting.attend(&member, &config.transport, &patience)?;
            let outcome = serve(&server, &mut seat, &config);
            drop(server);
            seat.leave(&outcome);
            outcome
        }
        _ => Err(invalid(
            "this process has no role to play: DMLC_ROLE must be server or scheduler",
        )),
    }
}

/// Starts a server for `meeting`, and says how it is to be presented there.
pub(super) fn start_server(
    config: &ServerConfig,
    meeting: &Meeting,
    index: Option<u32>,
    variables: &Variables,
    patience: &Patience,
) -> Result<(Server, Member)> {
    meeting.transport(&config.transport)?;
    let endpoint = Endpoint::choose(meeting, variables, patience)?;
    let config = config.clone().listen(endpoint.listen()).job(&meeting.job);
    crate::serving::raise_descriptor_limit();
    let server = Server::start(&config.workers(meeting.shape.workers))?;
    let mut member = Member::new(Kind::Server, index);
    member.addresses = vec![endpoint.advertise(server.address())?];
    Ok((server, member))
}

fn serve(server: &Server, seat: &mut Seat, config: &ServerConfig) -> Result<()> {
    while !server.wait_for_workers(Duration::ZERO)? {
        // The workers' processes can end before this server has counted them as dead.
        let settling = config.engine.grace + Duration::from_secs(5);
        if seat.has_ended(TICK)? && !server.wait_for_workers(settling)? {
            let message = "the workers have ended, and some of them never reached this server";
            return Err(Error::new(ErrorKind::WorkerDied, message));
        }
    }
    Ok(())
}
