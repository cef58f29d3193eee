//! Looks one TCP socket up in `/proc/net/tcp` and `tcp6`, which list them all.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use super::owner::{Owner, canonical};

/// The owner of the socket at `own` that is connected to `peer`, if it is listed.
pub(super) fn find(own: SocketAddr, peer: SocketAddr) -> io::Result<Option<Owner>> {
    for name in ["tcp", "tcp6"] {
        // A thread can have a network namespace of its own.
        let opened = File::open(format!("/proc/thread-self/net/{name}"))
            .or_else(|_| File::open(format!("/proc/net/{name}")));
        let file = match opened {
            Ok(file) => file,
            // A kernel without IPv6.
            Err(cause) if name == "tcp6" && cause.kind() == io::ErrorKind::NotFound => break,
            Err(cause) => {
                let message = format!("cannot read /proc/net/{name}: {cause}");
                return Err(io::Error::new(cause.kind(), message));
            }
        };
        for line in BufReader::new(file).lines() {
            if let Some((ends, owner)) = entry(&line?)
                && ends == [own, peer]
            {
                return Ok(Some(owner));
            }
        }
    }
    Ok(None)
}

/// Reads `slot own peer state queues timer retransmits uid timeout inode ...`.
fn entry(line: &str) -> Option<([SocketAddr; 2], Owner)> {
    let mut fields = line.split_whitespace();
    let ends = [address(fields.nth(1)?)?, address(fields.next()?)?];
    let (uid, inode) = (fields.nth(4)?.parse().ok()?, fields.nth(1)?.parse().ok()?);
    Some((ends, Owner::of_entry(uid, inode)))
}

/// Reads `ADDRESS:PORT` in hex. The address is printed as 32-bit words in the host's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(canonical(SocketAddr::new(ip, port)))
}
