//! What a host asks of the queue or the stage behind it. A service has no sockets and no clock.

use sparsewire_transport::ChannelId;

use crate::ErrorKind;
use crate::wire::Frame;

/// One handle on a host. A handle has a connection for each thread that is using it at once.
pub(crate) type ClientId = u64;

/// The client that the host's own threads belong to.
pub(crate) const OWN_PROCESS: ClientId = 0;

/// One request, and so the place for its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Caller {
    pub client: ClientId,
    /// Absent for a thread of the host's process.
    pub channel: Option<ChannelId>,
    pub request: u64,
}

pub(crate) type Replies = Vec<(Caller, Frame)>;

/// Answers requests, at once or when it can. Any call may answer any waiting request.
pub(crate) trait Service: Send {
    fn request(&mut self, caller: Caller, request: Frame, replies: &mut Replies);

    /// Forgets a request. If it was still waiting, says what for.
    fn withdraw(&mut self, caller: Caller) -> Option<String>;

    /// Ends the loan of an item, if `caller` has one. Unless it was taken, it is next to be popped.
    fn settle(&mut self, caller: Caller, is_taken: bool, replies: &mut Replies);

    /// A client's last connection has ended. `death` names it and says how, unless it said goodbye.
    fn left(&mut self, client: ClientId, death: Option<String>, replies: &mut Replies);

    /// The failure that answers every request once the host has shut down.
    fn farewell(&self) -> Frame;

    /// Ends a request's wait, unless it has been answered. The text of a time-out is what it awaited.
    fn cancel(&mut self, caller: Caller, replies: &mut Replies) {
        if let Some(awaited) = self.withdraw(caller) {
            replies.push((caller, Frame::failed(ErrorKind::TimedOut, awaited)));
        }
    }

    /// Undoes what can be undone of a request whose caller no longer listens.
    fn abandon(&mut self, caller: Caller, replies: &mut Replies) {
        self.withdraw(caller);
        self.settle(caller, false, replies);
    }
}

/// Removes `caller`'s entry from a list.
pub(crate) fn take<T>(list: &mut Vec<(Caller, T)>, caller: Caller) -> Option<T> {
    let at = list.iter().position(|(other, _)| *other == caller)?;
    Some(list.remove(at).1)
}
