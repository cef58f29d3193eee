//! The processes that a launcher has started side by side, for a tool that needs them and no job.

use sparsewire_protocol::Result;
use sparsewire_protocol::limits::MAX_WORKERS;
use sparsewire_transport::{Channel, Config, Listener};

use crate::cluster::Node;
use crate::deadline::{Attempt, Deadline};
use crate::env::{Job, Variables};
use crate::meeting::Meeting;
use crate::{pods, ports};

/// This process among the others.
#[derive(Clone, Debug)]
pub struct Peers {
    /// Its number. The first one listens.
    pub rank: u32,
    /// How many there are.
    pub count: u32,
    /// Where they meet.
    pub meeting: Meeting,
}

impl Peers {
    /// Those of `torchrun`, `launch`, `srun` or `mpirun`, if this process has any.
    pub fn find(
        variables: &Variables,
        transport: &Config,
        deadline: &Deadline,
    ) -> Result<Option<Self>> {
        if variables.torchrun_mark().is_some() {
            let count = variables.required("torchrun", "WORLD_SIZE", 1, MAX_WORKERS)?;
            let rank = variables.required("torchrun", "RANK", 0, count - 1)?;
            if count == 1 {
                return Ok(None);
            }
            if let Job::Torchrun(mut meeting, place) = Job::torchrun(variables, rank, count)? {
                if variables.text(crate::guard::MARK).is_some() {
                    // The launch around this process has a coordinator at any port that the user chose.
                    let Meeting {
                        job, host, shape, ..
                    } = meeting;
                    meeting = Meeting::with_spare_port(job, &host, None, shape);
                }
                pods::adjust(&mut meeting, place, variables, transport, deadline)?;
                return Ok(Some(Self {
                    rank,
                    count,
                    meeting,
                }));
            }
        }
        Ok(Node::find(variables)?.map(|Node { index, meeting }| Self {
            rank: index,
            count: meeting.shape.nodes,
            meeting,
        }))
    }

    /// For the first: where the others come.
    pub fn listen(&self, transport: &Config) -> Result<Vec<Listener>> {
        crate::resources::raise_descriptor_limit();
        ports::listen(&self.meeting, &self.meeting.transport(transport)?)
    }

    /// Connects to the first, whenever it comes up, until `greet` has found that it is the right one.
    pub fn reach<T>(
        &self,
        transport: &Config,
        deadline: &Deadline,
        greet: impl FnMut(Channel) -> Result<Attempt<T>>,
    ) -> Result<T> {
        ports::reach(&self.meeting, transport, deadline, greet)
    }
}
