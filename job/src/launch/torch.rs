//! The variables that `torchrun` gives its workers, and that PyTorch programs expect of any launcher.

use std::process::Command;

use crate::env::{OUTER_TORCHRUN, Variables};

/// A worker's place, each as a number and a count.
pub(super) struct Ranks {
    pub global: (u32, u32),
    pub local: (u32, u32),
    pub node: (u32, u32),
}

impl Ranks {
    /// Sets the variables of `worker`. `store` is a free address on rank 0's host.
    pub fn tell(&self, worker: &mut Command, store: Option<&str>, inherited: &Variables) {
        let outer = inherited.torchrun_mark();
        if let Some(mark) = outer.as_ref().filter(|_| self.global.1 == 1) {
            // The only worker stands for the launch, in the job that is around it.
            worker.env(OUTER_TORCHRUN, mark);
            return;
        }
        for (rank, size, (number, count)) in [
            ("RANK", "WORLD_SIZE", self.global),
            ("ROLE_RANK", "ROLE_WORLD_SIZE", self.global),
            ("LOCAL_RANK", "LOCAL_WORLD_SIZE", self.local),
            ("GROUP_RANK", "GROUP_WORLD_SIZE", self.node),
        ] {
            worker.env(rank, number.to_string());
            worker.env(size, count.to_string());
        }
        // These promise an agent, with a store of its own.
        worker.env_remove("TORCHELASTIC_RUN_ID");
        worker.env_remove("TORCHELASTIC_USE_AGENT_STORE");
        let (rank, workers) = self.global;
        worker.env(OUTER_TORCHRUN, format!("{rank}/{workers}/"));

        let is_unset = |name| inherited.text(name).is_none();
        if let Some((host, port)) = store.and_then(|store| store.rsplit_once(':')) {
            let host = host.trim_matches(['[', ']']);
            for (name, value) in [("MASTER_ADDR", host), ("MASTER_PORT", port)] {
                if outer.is_some() || is_unset(name) {
                    worker.env(name, value);
                }
            }
        }
        for (name, value, is_wanted) in [
            ("ROLE_NAME", "default", true),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", true),
            // Each worker would otherwise start a thread for every core.
            ("OMP_NUM_THREADS", "1", self.local.1 > 1),
        ] {
            if is_wanted && is_unset(name) {
                worker.env(name, value);
            }
        }
    }
}
