//! The HTTP endpoint: `/metrics`, `/health` and `/ready`. Each connection gets one answer, from a
//! thread of its own, so a stalled one holds up no other.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use sparsewire::{Error, ErrorKind, Result};
use sparsewire_cluster::{Node, Service};
use sparsewire_transport::fork::CloseOnFork;

use super::Monitor;
use super::access::Access;
use super::exposition::{self, Detail};
use super::readiness::Readiness;
use crate::ServerConfig;

/// One more cuts off the oldest.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8192;
/// For a request to arrive, and for each write of its answer.
const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a scrape waits for the one before it.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(2);
/// How soon to accept again after running out of descriptors.
const RETRY: Duration = Duration::from_millis(50);

type Stream = CloseOnFork<TcpStream>;

/// Answers until it is dropped.
pub(crate) struct Endpoint {
    address: String,
    listener: Arc<Listener>,
    thread: Option<JoinHandle<()>>,
}

struct Listener {
    socket: CloseOnFork<TcpListener>,
    is_closed: AtomicBool,
}

struct Pages {
    /// A stalled client must not keep the tables' memory after the server has gone.
    service: Weak<Service>,
    monitor: Monitor,
    access: Access,
    /// A stuck serving thread may hold a lock that a scrape needs. Then one scrape waits for it,
    /// and not one thread more with each attempt.
    scraping: Mutex<()>,
    readiness: Mutex<Readiness>,
}

impl Endpoint {
    /// Starts it, if `config` asks for one.
    pub fn start(
        config: &ServerConfig,
        service: &Arc<Service>,
        monitor: Monitor,
    ) -> Result<Option<Self>> {
        let Some(address) = &config.metrics else {
            return Ok(None);
        };
        let pages = Pages {
            service: Arc::downgrade(service),
            monitor,
            access: Access::new(config)?,
            scraping: Mutex::default(),
            readiness: Mutex::default(),
        };
        let is_open = config.transport.get_token().is_some() || config.transport.get_insecure();
        Self::bind(address, is_open, pages)
            .map(Some)
            .map_err(|error| {
                let kind = match error.kind() {
                    io::ErrorKind::InvalidInput => ErrorKind::InvalidArgument,
                    _ => ErrorKind::Other,
                };
                Error::new(kind, format!("cannot serve metrics on {address}: {error}"))
            })
    }

    fn bind(address: &str, may_leave_loopback: bool, pages: Pages) -> io::Result<Self> {
        let addresses: Vec<_> = address.to_socket_addrs()?.collect();
        let is_loopback = addresses
            .iter()
            .all(|a| a.ip().to_canonical().is_loopback());
        if !is_loopback && !may_leave_loopback {
            let message = "listening beyond loopback needs SPARSEWIRE_TOKEN or --insecure";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let socket = CloseOnFork::create(|| TcpListener::bind(&*addresses))?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?.to_string();
        let is_closed = AtomicBool::new(false);
        let listener = Arc::new(Listener { socket, is_closed });
        let theirs = listener.clone();
        let thread = Some(spawn(move || theirs.run(&Arc::new(pages)))?);
        Ok(Self {
            address,
            listener,
            thread,
        })
    }

    pub fn address(&self) -> &str {
        &self.address
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.listener.socket.is_inherited() {
            return std::mem::forget(thread);
        }
        self.listener.is_closed.store(true, SeqCst);
        // This ends the thread's `poll`.
        _ = rustix::net::shutdown(&self.listener.socket, rustix::net::Shutdown::Both);
        _ = thread.map(JoinHandle::join);
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("sw-metrics".into()).spawn(work)
}

fn cut_off(stream: Weak<Stream>) {
    if let Some(stream) = stream.upgrade() {
        _ = stream.shutdown(Shutdown::Both);
    }
}

impl Listener {
    fn run(&self, pages: &Arc<Pages>) {
        let mut open: VecDeque<Weak<Stream>> = VecDeque::new();
        loop {
            _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], None);
            if self.is_closed.load(SeqCst) {
                return open.into_iter().for_each(cut_off);
            }
            let Ok(stream) = CloseOnFork::create(|| self.socket.accept().map(|pair| pair.0)) else {
                thread::sleep(RETRY);
                continue;
            };
            open.retain(|stream| stream.strong_count() > 0);
            let excess = (open.len() + 1).saturating_sub(MAX_CONNECTIONS);
            open.drain(..excess).for_each(cut_off);
            let (stream, pages) = (Arc::new(stream), pages.clone());
            open.push_back(Arc::downgrade(&stream));
            let started = spawn(move || {
                if let Err(error) = pages.answer(&stream) {
                    tracing::debug!("an HTTP request was dropped: {error}");
                }
            });
            if let Err(error) = started {
                tracing::warn!("cannot answer an HTTP request: {error}");
            }
        }
    }
}

#[derive(Default)]
struct Request {
    method: String,
    path: String,
    authorization: Option<String>,
}

/// The request, or `None` if it is malformed or too long.
fn read_request(mut stream: &TcpStream) -> io::Result<Option<Request>> {
    let (start, mut bytes, mut len) = (Instant::now(), [0; MAX_REQUEST_BYTES], 0);
    while len < bytes.len() {
        let left = TIMEOUT.checked_sub(start.elapsed());
        stream.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
        match stream.read(&mut bytes[len..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            more => len += more,
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                let mut headers = request.headers.iter();
                let header = headers.find(|h| h.name.eq_ignore_ascii_case("authorization"));
                return Ok(request.method.zip(path).map(|(method, path)| Request {
                    method: method.into(),
                    path: path.into(),
                    authorization: header.map(|h| String::from_utf8_lossy(h.value).into()),
                }));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

impl Pages {
    fn answer(&self, mut stream: &TcpStream) -> io::Result<()> {
        const TEXT: &str = "text/plain; charset=utf-8";
        const UNAVAILABLE: &str = "503 Service Unavailable";
        const NO_CLUSTER: &str =
            "only a follower and a cluster's server have /ready: try /health\n";
        const WRONG_TOKEN: &str = "the bearer token is not the server's SPARSEWIRE_METRICS_TOKEN\n";
        let Request {
            method,
            path,
            authorization,
        } = read_request(stream)?.unwrap_or_default();
        let (status, content_type, body) = match (&*method, &*path) {
            ("GET" | "HEAD", "/metrics") => {
                let detail = self.access.detail(stream, authorization.as_deref());
                match detail.map(|detail| self.scrape(detail)) {
                    Some(Some(page)) => ("200 OK", exposition::CONTENT_TYPE, page),
                    Some(None) => (UNAVAILABLE, TEXT, "busy: see /health\n".into()),
                    None => ("403 Forbidden", TEXT, WRONG_TOKEN.into()),
                }
            }
            ("GET" | "HEAD", "/health") => match &*self.monitor.problems() {
                [] => ("200 OK", TEXT, "ok\n".into()),
                problems => (UNAVAILABLE, TEXT, problems.join("\n") + "\n"),
            },
            ("GET" | "HEAD", "/ready") => match self.service.upgrade().as_deref() {
                Some(Service::Member(node)) => match self.obstacle(node) {
                    None => ("200 OK", TEXT, "ok\n".into()),
                    Some(obstacle) => (UNAVAILABLE, TEXT, format!("{obstacle}\n")),
                },
                _ => match self.monitor.follower.as_ref().map(|it| it.is_whole()) {
                    Some(true) => ("200 OK", TEXT, "ok\n".into()),
                    Some(false) => (UNAVAILABLE, TEXT, "it has no whole copy yet\n".into()),
                    None => ("404 Not Found", TEXT, NO_CLUSTER.into()),
                },
            },
            ("GET" | "HEAD", _) => ("404 Not Found", TEXT, "try /metrics or /health\n".into()),
            ("", _) => ("400 Bad Request", TEXT, String::new()),
            _ => ("405 Method Not Allowed", TEXT, String::new()),
        };
        let answer = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
            body.len(),
            if method == "HEAD" { "" } else { &body },
        );
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.write_all(answer.as_bytes())
    }

    /// Why a cluster's server is not ready.
    fn obstacle(&self, node: &Node) -> Option<&'static str> {
        if !self.monitor.problems().is_empty() {
            return Some("a serving thread is stuck or has ended: see /health");
        }
        match self.readiness.try_lock_for(SCRAPE_PATIENCE) {
            Some(mut readiness) => readiness.obstacle(node),
            None => Some("busy: see /health"),
        }
    }

    fn scrape(&self, detail: Detail) -> Option<String> {
        let _turn = self.scraping.try_lock_for(SCRAPE_PATIENCE)?;
        let stats = self.service.upgrade()?.stats();
        Some(exposition::render(stats, detail))
    }
}
