//! Keeps secrets out of the report. Each host removes its own, before anything leaves it.
//!
//! Only variables that bear on the network and the launcher are listed. Those that are named like a
//! secret lose their value, which is also cut out of any other text, as are a URL's user and query.

use std::collections::BTreeMap;

const HIDDEN: &str = "<hidden>";
const SECRET_WORDS: [&str; 6] = ["TOKEN", "PASS", "SECRET", "KEY", "CREDENTIAL", "AUTH"];
/// A value this short under another program's name is a switch, and would be found everywhere.
const SHORTEST_FOREIGN_BYTES: usize = 8;
const LISTED_PREFIXES: [&str; 5] = ["SPARSEWIRE_", "NCCL_", "GLOO_", "UCX_", "DMLC_"];
const LISTED_NAMES: [&str; 14] = [
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "OMP_NUM_THREADS",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_STEP_NODELIST",
    "SLURM_CPUS_PER_TASK",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
];

/// The values to hide, the longest first.
pub(super) struct Secrets(Vec<String>);

fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

fn is_secret(name: &str) -> bool {
    // A partition key is a number that says which InfiniBand network is meant.
    let name = name.to_ascii_uppercase().replace("_IB_PKEY", "");
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

impl Secrets {
    pub fn of_process() -> Self {
        Self::of(environment())
    }

    fn of(variables: impl Iterator<Item = (String, String)>) -> Self {
        let mut values = Vec::new();
        for (name, value) in variables {
            let shortest = if name.starts_with("SPARSEWIRE_") {
                1
            } else {
                SHORTEST_FOREIGN_BYTES
            };
            let value = value.trim();
            if is_secret(&name) && value.len() >= shortest {
                // An error may have quoted it.
                values.extend([value.to_owned(), value.escape_debug().to_string()]);
            }
        }
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        values.dedup();
        Self(values)
    }

    pub fn hide(&self, text: &str) -> String {
        let text = self
            .0
            .iter()
            .fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
        text.split(' ')
            .map(hide_in_url)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// A password may hold any character, so in a list of URLs this rather hides too much.
fn hide_in_url(word: &str) -> String {
    let (scheme, mut rest) = word.split_at(word.find("://").map_or(0, |at| at + 3));
    let mut shown = scheme.to_owned();
    let is_url = !scheme.is_empty();
    if let Some((user, place)) = rest.rsplit_once('@')
        && (is_url || user.contains(':'))
    {
        if user.contains('?') {
            return shown + HIDDEN;
        }
        shown += &format!("{HIDDEN}@");
        rest = place;
    }
    match rest
        .split_once(['?', '#'])
        .filter(|(_, query)| is_url || query.contains('='))
    {
        Some((place, _)) => format!("{shown}{place}?{HIDDEN}"),
        None => shown + rest,
    }
}

/// The variables that go into the report.
pub(super) fn variables(secrets: &Secrets) -> BTreeMap<String, String> {
    let is_listed = |name: &str| {
        LISTED_NAMES.contains(&name) || LISTED_PREFIXES.iter().any(|it| name.starts_with(it))
    };
    let shown = |(name, value): (String, String)| {
        let value = if is_secret(&name) && !value.is_empty() {
            HIDDEN.into()
        } else {
            secrets.hide(&value)
        };
        (name, value)
    };
    environment()
        .filter(|(name, _)| is_listed(name))
        .map(shown)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_cut_out_of_any_text_and_the_rest_stays() {
        let variables = [
            ("SPARSEWIRE_TOKEN", "se\"same"),
            ("aws_secret_access_key", "wJalrXUtnFEMI"),
            ("TOKENIZERS_PARALLELISM", "false"),
            ("SPARSEWIRE_IB_PKEY", "0x8001"),
        ];
        let secrets = Secrets::of(variables.into_iter().map(|(n, v)| (n.into(), v.into())));
        for (text, expected) in [
            (
                "not \"se\\\"same\" or se\"same",
                "not \"<hidden>\" or <hidden>",
            ),
            ("/data/wJalrXUtnFEMI/x", "/data/<hidden>/x"),
            (
                "at https://me:p@/ss@etcd:2379/v3 now",
                "at https://<hidden>@etcd:2379/v3 now",
            ),
            ("me:pass@etcd:2379", "<hidden>@etcd:2379"),
            ("s3://bucket/x?sig=abc&y", "s3://bucket/x?<hidden>"),
            ("s3://bucket/x?user=a@b&sig=abc", "s3://<hidden>"),
            (
                "false 0x8001 node0:7070 why?",
                "false 0x8001 node0:7070 why?",
            ),
        ] {
            assert_eq!(secrets.hide(text), expected);
        }
    }
}
