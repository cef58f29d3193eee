//! How a worker leaves when its program drops it without closing it.
//!
//! The program may be on its way to a failing exit, and the other workers must then not go on
//! without it. So what is queued is delivered at once, and the [`Goodbye`] is postponed.

use std::thread;
use std::time::{Duration, Instant};

use sparsewire_transport::goodbye::{self, Goodbye};

use crate::call::Call;
use crate::session::Session;
use crate::{Client, ClientConfig};
use crate::{ErrorKind, Result};
use sparsewire_protocol::Control;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A server that has not answered once is still sent the goodbye, but is hardly waited for.
const SILENT_SERVER_TIMEOUT: Duration = Duration::from_millis(100);

/// Joins the servers, in place of a dropped worker if one still has the rank.
pub(crate) fn join(config: &ClientConfig) -> Result<Session> {
    if config.rank.is_none() {
        return Session::connect(config, None);
    }
    for server in &config.servers {
        goodbye::hasten_for(server);
    }
    // Another process's goodbye cannot be hastened.
    let deadline = Instant::now() + goodbye::DELAY * 3 / 2;
    loop {
        match Session::connect(config, None) {
            Err(error) if error.kind() == ErrorKind::Conflict && Instant::now() < deadline => {
                thread::sleep(RETRY_PAUSE);
            }
            result => return result,
        }
    }
}

/// Leaves on behalf of a worker's session that is being dropped.
pub(crate) fn leave(session: &Session) {
    if let Err(error) = deliver(session) {
        tracing::warn!("while closing the client: {error}");
    }
    let (exchange, servers) = (session.exchange.clone(), session.all());
    let say = move |clean: bool| {
        let call = Call::control(servers, &Control::Goodbye { withdraw: false });
        let said = clean.then(|| exchange.run(call, &mut |_, _| Ok(())));
        exchange.shut_down();
        match said {
            Some(Err(error)) if error.kind() == ErrorKind::TimedOut => Err(error.to_string()),
            _ => Ok(()),
        }
    };
    Goodbye::new(&session.exchange.config.servers, say).postpone(goodbye::DELAY);
}

/// Waits until the servers have all that is queued, and reports a push that failed unseen.
fn deliver(session: &Session) -> Result<()> {
    // A server takes a client's requests in order, and this one changes nothing.
    let confirmed = crate::order::await_confirmations(session);
    match confirmed.and_then(|()| session.tell_all(&Control::AdvanceStep { by: 0 })) {
        Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Interrupted) => {
            session
                .exchange
                .enter()?
                .input(|machine| machine.shorten_timeout(SILENT_SERVER_TIMEOUT));
            Err(error)
        }
        _ => session.check_dropped_pushes(),
    }
}

impl Client {
    /// Waits until the servers have all that is queued, and reports a push that failed unseen. It is the
    /// first half of [`close`](Self::close), for a binding that postpones the second.
    pub fn deliver(&self) -> Result<()> {
        deliver(&self.session)
    }
}
