//! `sparsewire doctor`: a list of checks, each with a remedy if it finds a problem.

mod host;
mod report;
mod trials;

use std::io::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sparsewire::ClientConfig;
use sparsewire_transport::Config;
use sparsewire_transport::rdma::{Rdma, Report};

/// Check this host, try each transport, and say how to mend what is wrong.
///
/// It exits with status 1 if a check fails. Having no RDMA is a failure only if SPARSEWIRE_TRANSPORT
/// allows nothing else.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Also test the path to the server at host:port or unix:PATH, with SPARSEWIRE_TOKEN
    #[arg(value_name = "ADDR")]
    address: Option<String>,
    /// Instead join the job as a worker, and test a round with all the others. Run it in your
    /// program's place, under the same launcher
    #[arg(long, conflicts_with = "address")]
    job: bool,
    /// Also time every pair of hosts over each transport, and write it all to FILE, without secrets.
    /// Run it alone, or in your program's place under any launcher
    #[arg(long, value_name = "FILE", conflicts_with_all = ["address", "job"])]
    report: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    /// Not there, and not needed.
    Absent,
    Warning,
    Failed,
}

#[derive(Clone, Serialize, Deserialize)]
struct Check {
    name: String,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

impl Check {
    fn ok(name: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            status: Status::Ok,
            detail: detail.into(),
            remedy: None,
        }
    }

    /// The same finding, as a problem.
    fn is(mut self, status: Status, remedy: impl Into<String>) -> Self {
        (self.status, self.remedy) = (status, Some(remedy.into()));
        self
    }
}

#[derive(Serialize)]
struct Diagnosis {
    ok: bool,
    checks: Vec<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rdma: Option<Report>,
}

impl Diagnosis {
    fn text(&self) -> String {
        let width = self.checks.iter().map(|check| check.name.len()).max();
        let width = width.unwrap_or(0);
        let mut text = String::new();
        for check in &self.checks {
            let status = match check.status {
                Status::Ok => "ok",
                Status::Absent => "absent",
                Status::Warning => "WARNING",
                Status::Failed => "FAILED",
            };
            let detail = crate::metrics::text::Plain(&check.detail);
            text += &format!("{status:8}{:width$}  {detail}\n", check.name);
            if let Some(remedy) = &check.remedy {
                text += &format!("{:8}{:width$}  -> {remedy}\n", "", "");
            }
        }
        text
    }
}

fn examine(address: Option<&str>) -> (Vec<Check>, Option<Report>) {
    let settings = || -> sparsewire::Result<_> {
        ClientConfig::from_env()?;
        Ok((Config::from_env()?, Rdma::from_env()?))
    };
    let (config, rdma) = match settings() {
        Ok(settings) => settings,
        Err(error) => {
            let check = Check::ok("settings", error.to_string());
            return (vec![check.is(Status::Failed, "Correct or unset it.")], None);
        }
    };
    // The interface that leads to the server bears on the choice of GID.
    let route = address.and_then(|address| sparsewire_job::address::route(address).ok());
    let report = rdma.report(route.map(|(local, _)| local));
    let list = config.get_transports().join(",");
    let token = config.get_token().map_or("no token", |_| "a token");
    let mut checks = vec![Check::ok("settings", format!("transports {list}; {token}"))];
    checks.extend([host::cores(), host::huge_pages()]);
    checks.extend(host::rdma(&report));
    checks.extend(trials::self_tests(&config, &report));
    if let Some(address) = address {
        checks.extend(trials::path(address, &config, &report));
    }
    (checks, Some(report))
}

pub(super) fn run(args: Args, cli: &[std::ffi::OsString]) -> anyhow::Result<u8> {
    let (checks, rdma) = if let Some(path) = &args.report {
        let Some(checks) = report::run(path)? else {
            return Ok(0);
        };
        (checks, None)
    } else if args.job {
        (trials::job(cli), None)
    } else {
        examine(args.address.as_deref())
    };
    let ok = checks.iter().all(|check| check.status != Status::Failed);
    let diagnosis = Diagnosis { ok, checks, rdma };
    let page = if args.json {
        serde_json::to_string(&diagnosis)? + "\n"
    } else {
        diagnosis.text()
    };
    match std::io::stdout().write_all(page.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok((!ok).into()),
    }
}
