//! Which scrapers may see the tables' names.

use std::net::TcpStream;

use sparsewire::{Error, ErrorKind, Result};

use super::exposition::Detail;
use crate::ServerConfig;

const VARIABLE: &str = "SPARSEWIRE_METRICS_TOKEN";

pub(crate) fn token_from_env() -> Result<Option<String>> {
    crate::config::secret(VARIABLE)
}

fn invalid(problem: &str) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("{VARIABLE} {problem}"))
}

/// Compares in a time that does not tell how much of a guess was right.
fn is_same_secret(guess: &str, secret: &str) -> bool {
    let pairs = guess.bytes().zip(secret.bytes());
    let differences = pairs.fold(0, |all, (a, b)| std::hint::black_box(all | (a ^ b)));
    guess.len() == secret.len() && differences == 0
}

pub(super) struct Access {
    token: Option<String>,
    /// Whether anyone could connect to the server and list its tables.
    is_open: bool,
}

impl Access {
    pub fn new(config: &ServerConfig) -> Result<Self> {
        // HTTP drops the spaces around a header's value, as Prometheus does around a file's.
        let token = config.metrics_token.as_deref().map(str::trim);
        let token = token.filter(|token| !token.is_empty());
        let transport_token = config.transport.get_token();
        let secrets = [transport_token, config.read_token.as_deref()];
        if token.is_some() && secrets.iter().any(|it| token == it.map(str::trim)) {
            return Err(invalid(
                "travels in clear, so it must differ from SPARSEWIRE_TOKEN and SPARSEWIRE_READ_TOKEN",
            ));
        }
        Ok(Self {
            token: token.map(Into::into),
            is_open: transport_token.is_none() && config.transport.get_insecure(),
        })
    }

    /// What a scraper may see, given its `Authorization` header, or `None` if its token is wrong.
    pub fn detail(&self, stream: &TcpStream, authorization: Option<&str>) -> Option<Detail> {
        if let Some(token) = &self.token
            && let Some((scheme, shown)) = authorization.and_then(|text| text.split_once(' '))
            && scheme.eq_ignore_ascii_case("bearer")
        {
            return is_same_secret(shown.trim(), token).then_some(Detail::ByTable);
        }
        if self.is_open || sparsewire_transport::is_own_user(stream) {
            Some(Detail::ByTable)
        } else {
            Some(Detail::Totals)
        }
    }
}
