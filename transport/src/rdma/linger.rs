//! The link as its channel holds it. Destroying a queue pair discards the writes in flight, so a
//! link that is dropped after a clean goodbye lives on until they have arrived, as a socket does.

use std::time::{Duration, Instant};

use super::link::RdmaLink;
use crate::Result;
use crate::backend::{Link, Readiness, Record};

/// How long the dropping thread itself waits. It is ample for a healthy card, and spares a process
/// that exits next the loss of its last message.
const SPIN: Duration = Duration::from_millis(1);
/// After that the janitor looks this often, for this long at most.
const PAUSE: Duration = Duration::from_millis(1);
const LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Lingering {
    /// Taken only when dropping.
    link: Option<RdmaLink>,
    has_said_goodbye: bool,
}

impl Lingering {
    pub fn new(link: RdmaLink) -> Self {
        Self {
            link: Some(link),
            has_said_goodbye: false,
        }
    }

    #[inline]
    pub fn link(&mut self) -> &mut RdmaLink {
        self.link
            .as_mut()
            .expect("the link is there until it is dropped")
    }
}

impl Link for Lingering {
    fn max_record_bytes(&self) -> usize {
        self.link
            .as_ref()
            .map_or(0, |link| link.shape.max_record_bytes())
    }

    fn readiness(&self) -> Readiness<'_> {
        Readiness::Notified
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.link().reserve(len)
    }

    #[inline]
    fn commit(&mut self, len: usize, tag: u8) -> Result<()> {
        self.link().commit(len, tag)
    }

    fn is_delivered(&mut self) -> Result<bool> {
        self.link().is_delivered()
    }

    fn linger(&mut self) {
        self.has_said_goodbye = true;
    }

    #[inline]
    fn peek(&mut self) -> Result<Option<Record<'_>>> {
        self.link().peek()
    }

    #[inline]
    fn release(&mut self) {
        self.link().release();
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        let Some(mut link) = self.link.take().filter(|_| self.has_said_goodbye) else {
            return;
        };
        let start = Instant::now();
        while matches!(link.is_delivered(), Ok(false)) {
            if start.elapsed() >= SPIN {
                let host = link.host.clone();
                let job = move || {
                    let is_pending =
                        matches!(link.is_delivered(), Ok(false)) && start.elapsed() < LIMIT;
                    is_pending.then(|| Instant::now() + PAUSE)
                };
                if let Err(error) = host.janitor.add(Instant::now(), job) {
                    tracing::warn!("a dropped RDMA channel may lose its last messages: {error}");
                }
                return;
            }
            std::hint::spin_loop();
        }
    }
}
