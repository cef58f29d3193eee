//! The few calls that a cluster makes of etcd, through its JSON gateway.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use sparsewire::{Error, ErrorKind, Result};
use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

/// After this, the next of the URLs is tried.
const TIMEOUT: Duration = Duration::from_secs(2);
/// gRPC's codes for a request that is wrong, or is not allowed.
const REFUSALS: [u64; 4] = [3, 7, 9, 16];

/// How etcd is reached.
#[derive(Clone, Default)]
pub(crate) struct Access {
    pub urls: Vec<String>,
    /// With its password.
    pub user: Option<(String, String)>,
    pub cacert: Option<PathBuf>,
    /// With its key.
    pub cert: Option<(PathBuf, PathBuf)>,
}

/// An error is [`Refused`](ErrorKind::Refused) if trying again will not help.
pub(crate) struct Etcd {
    agent: Agent,
    /// The first is in use.
    urls: Vec<String>,
    user: Option<(String, String)>,
    token: Option<String>,
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// The gateway writes 64-bit numbers as strings, and leaves zeros out.
fn number(value: &Value) -> u64 {
    value
        .as_str()
        .and_then(|text| text.parse().ok())
        .unwrap_or(0)
}

/// The version and the value of each key in a range.
fn values(range: &Value) -> impl Iterator<Item = (u64, Vec<u8>)> {
    range["kvs"].as_array().into_iter().flatten().map(|pair| {
        let value = BASE64_STANDARD.decode(pair["value"].as_str().unwrap_or(""));
        (number(&pair["version"]), value.unwrap_or_default())
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|cause| Error::invalid(format!("cannot read {path:?}: {cause}")))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let pem = read(path)?;
    let found = Vec::from_iter(ureq::tls::parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    }));
    if found.is_empty() {
        return Err(Error::invalid(format!(
            "{path:?} holds no certificate in PEM form"
        )));
    }
    Ok(found)
}

fn tls(access: &Access) -> Result<TlsConfig> {
    #[allow(
        deprecated,
        reason = "the other provider adds minutes of C to every build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    if let Some(path) = &access.cacert {
        config = config.root_certs(RootCerts::new_with_certs(&certificates(path)?));
    }
    if let Some((cert, path)) = &access.cert {
        let key = PrivateKey::from_pem(&read(path)?);
        let key =
            key.map_err(|_| Error::invalid(format!("{path:?} holds no private key in PEM form")))?;
        config = config.client_cert(Some(ClientCert::new_with_certs(&certificates(cert)?, key)));
    }
    Ok(config.build())
}

impl Etcd {
    pub fn new(access: &Access) -> Result<Self> {
        let has_tls = access.cacert.is_some() || access.cert.is_some();
        let complete = |url: &String| match url.trim().trim_end_matches('/') {
            // It would be shown in messages.
            url if url.contains('@') => Err(Error::invalid(
                "an etcd URL cannot hold a password. Use --etcd-user and SPARSEWIRE_ETCD_PASSWORD",
            )),
            url if has_tls && url.starts_with("http://") => Err(Error::invalid(format!(
                "certificates were given for etcd, and {url:?} would not use them. Write https://"
            ))),
            url if url.contains("://") => Ok(url.to_owned()),
            url => Ok(format!("http{}://{url}", if has_tls { "s" } else { "" })),
        };
        let urls = access
            .urls
            .iter()
            .map(complete)
            .collect::<Result<Vec<_>>>()?;
        if urls.is_empty() {
            return Err(Error::invalid("a cluster needs the URL of an etcd"));
        }
        let config = Agent::config_builder()
            .tls_config(tls(access)?)
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0);
        Ok(Self {
            agent: config.build().into(),
            urls,
            user: access.user.clone(),
            token: None,
        })
    }

    fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let mut request = self.agent.post(format!("{}/v3/{path}", self.urls[0]));
        if let Some(token) = &self.token {
            request = request.header("Authorization", token);
        }
        let reply = request.send(body.to_string());
        let reply = reply.and_then(|mut it| Ok((it.status(), it.body_mut().read_to_vec()?)));
        let (status, body) = reply.map_err(|error| {
            let kind = match &error {
                ureq::Error::Io(cause) if cause.kind() != std::io::ErrorKind::InvalidData => {
                    ErrorKind::Disconnected
                }
                ureq::Error::Timeout(_)
                | ureq::Error::HostNotFound
                | ureq::Error::ConnectionFailed => ErrorKind::Disconnected,
                _ => ErrorKind::Refused,
            };
            Error::new(kind, error.to_string())
        })?;
        let Ok(reply) = serde_json::from_slice::<Value>(&body) else {
            let text = String::from_utf8_lossy(&body);
            let message = format!(
                "it answers {status}, and not as etcd 3.4 or later does: {:.200}",
                text.trim()
            );
            let kind = if status.is_server_error() {
                ErrorKind::Disconnected
            } else {
                ErrorKind::Refused
            };
            return Err(Error::new(kind, message));
        };
        // A stream's error is inside its message.
        let failure = Some(&reply["error"])
            .filter(|it| it.is_object())
            .unwrap_or(&reply);
        match failure["message"].as_str() {
            None if status.is_success() => Ok(reply),
            message => {
                let code = failure["code"].as_u64().or(failure["grpc_code"].as_u64());
                let is_refusal = code.is_some_and(|code| REFUSALS.contains(&code));
                let kind = if is_refusal {
                    ErrorKind::Refused
                } else {
                    ErrorKind::Disconnected
                };
                Err(Error::new(kind, message.unwrap_or(status.as_str())))
            }
        }
    }

    fn post_as_user(&mut self, path: &str, body: &Value) -> Result<Value> {
        if self.token.is_some() {
            match self.post(path, body) {
                // A token runs out, and ends with etcd's process.
                Err(error) if error.kind() == ErrorKind::Refused => self.token = None,
                result => return result,
            }
        }
        if let Some((name, password)) = &self.user {
            let reply = self.post(
                "auth/authenticate",
                &json!({"name": name, "password": password}),
            )?;
            self.token = reply["token"].as_str().map(str::to_owned);
        }
        self.post(path, body)
    }

    /// Makes a request of the first member that answers.
    pub fn call(&mut self, path: &str, body: &Value) -> Result<Value> {
        let mut failure = None;
        for _ in 0..self.urls.len() {
            match self.post_as_user(path, body) {
                Ok(reply) => return Ok(reply),
                Err(error) => {
                    _ = failure
                        .get_or_insert(error.context(format_args!("etcd at {}", self.urls[0])))
                }
            }
            self.urls.rotate_left(1);
        }
        Err(failure.expect("there is a URL"))
    }

    /// If the key has `version`, stores `value`, if any, and returns `None`. Otherwise returns the version and
    /// the value that it has. A key that is absent has version 0.
    pub fn swap(
        &mut self,
        key: &str,
        version: u64,
        value: Option<&[u8]>,
    ) -> Result<Option<(u64, Vec<u8>)>> {
        let key = encode(key);
        let put = value.map(|value| json!({"request_put": {"key": key, "value": encode(value)}}));
        let request = json!({
            "compare": [{"key": key, "target": "VERSION", "result": "EQUAL", "version": version.to_string()}],
            "success": Vec::from_iter(put),
            "failure": [{"request_range": {"key": key}}],
        });
        let reply = self.call("kv/txn", &request)?;
        let stored = values(&reply["responses"][0]["response_range"]).next();
        Ok((reply["succeeded"] != true).then(|| stored.unwrap_or_default()))
    }

    /// The values of the keys in a directory, whose name ends with a slash.
    pub fn list(&mut self, directory: &str) -> Result<Vec<Vec<u8>>> {
        let end = format!("{}0", directory.trim_end_matches('/'));
        let reply = self.call(
            "kv/range",
            &json!({"key": encode(directory), "range_end": encode(end)}),
        )?;
        Ok(values(&reply).map(|(_, value)| value).collect())
    }

    pub fn delete(&mut self, key: &str) -> Result<()> {
        self.call("kv/deleterange", &json!({"key": encode(key)}))
            .map(drop)
    }

    /// Stores a key that lasts while the lease that is returned is [renewed](Self::renew).
    pub fn lease(&mut self, key: &str, value: &[u8], time: Duration) -> Result<String> {
        let reply = self.call("lease/grant", &json!({"TTL": time.as_secs()}))?;
        let lease = reply["ID"].as_str().unwrap_or("0").to_owned();
        self.call(
            "kv/put",
            &json!({"key": encode(key), "value": encode(value), "lease": lease}),
        )?;
        Ok(lease)
    }

    /// Returns false if the lease has run out.
    pub fn renew(&mut self, lease: &str) -> Result<bool> {
        let reply = self.call("lease/keepalive", &json!({"ID": lease}))?;
        Ok(number(&reply["result"]["TTL"]) > 0)
    }

    pub fn revoke(&mut self, lease: &str) -> Result<()> {
        self.call("lease/revoke", &json!({"ID": lease})).map(drop)
    }
}
