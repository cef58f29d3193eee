//! The flags for rows on disk.

use std::path::PathBuf;

use crate::ServerConfig;
use crate::cli::parse_bytes;
use crate::job::Launch;

#[derive(clap::Args)]
pub(in crate::cli) struct SpillArgs {
    /// Where sparse tables' cold rows go at the memory limit: a local disk [default: SPARSEWIRE_SPILL_DIR]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// A server's most space there, such as 2TiB [default: SPARSEWIRE_SPILL_LIMIT, or the whole disk]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    spill_limit: Option<u64>,
}

impl SpillArgs {
    pub fn apply(&self, config: &mut ServerConfig) {
        config.spill_dir = self.spill_dir.clone().or(config.spill_dir.take());
        config.spill_limit_bytes = self.spill_limit.or(config.spill_limit_bytes);
    }

    pub fn pass_on(&self, mut launch: Launch) -> Launch {
        if let Some(directory) = &self.spill_dir {
            launch = launch.server_variable("SPARSEWIRE_SPILL_DIR", directory);
        }
        if let Some(bytes) = self.spill_limit {
            launch = launch.server_variable("SPARSEWIRE_SPILL_LIMIT", bytes.to_string());
        }
        launch
    }
}
