//! A silent host is noticed in about the time-out. A process that merely does not read is not.

use std::time::{Duration, Instant};

use sparsewire_transport::{Channel, Error, ErrorKind, Event, Listener, Poller, connect};

use crate::hosts::{FAR, cut_off_far_host, in_own_network, on_far_host};
use crate::{PATIENCE, config};

/// With it, a host may be silent for a little over three seconds.
const TIMEOUT: Duration = Duration::from_millis(200);
/// More than the buffers of both ends.
const BULK_BYTES: usize = 24 << 20;

/// The connection's end, as each way of waiting meets it, unless `limit` passes first.
type Wait = fn(Channel, Duration) -> Result<Channel, Error>;

const WAITS: [Wait; 3] = [blocking, polling, spinning];

fn blocking(mut channel: Channel, limit: Duration) -> Result<Channel, Error> {
    match channel.recv_timeout(Some(limit)).map(drop).unwrap_err() {
        error if error.to_string().contains("waiting for a message") => Ok(channel),
        error => Err(error),
    }
}

fn polling(channel: Channel, limit: Duration) -> Result<Channel, Error> {
    let mut poller = Poller::new(&config("tcp")).unwrap();
    let (id, start, mut events) = (poller.insert(channel)?, Instant::now(), Vec::new());
    while let Some(left) = limit.checked_sub(start.elapsed()) {
        poller.poll(&mut events, left)?;
        if events.contains(&Event::Readable(id)) {
            poller.channel(id).unwrap().try_recv()?;
        }
    }
    Ok(poller.remove(id).unwrap())
}

fn spinning(mut channel: Channel, limit: Duration) -> Result<Channel, Error> {
    let start = Instant::now();
    while start.elapsed() < limit {
        channel.try_recv()?;
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(channel)
}

fn away(channel: Channel, limit: Duration) -> Result<Channel, Error> {
    std::thread::sleep(limit);
    Ok(channel)
}

#[test]
fn a_peer_that_reads_nothing_for_long_keeps_its_connection() {
    let pause = |wait: Wait, message_bytes: usize| {
        let listener = crate::bind(&config("tcp"));
        let hasty = config("tcp").timeout(TIMEOUT);
        // On a loaded machine, so short a time-out can pass during the handshake.
        let mut sender = (0..100)
            .find_map(|_| connect(listener.local_addr(), &hasty).ok())
            .unwrap();
        sender.post(&[b"first"]).unwrap();
        let mut reader = loop {
            let mut channel = listener.accept(PATIENCE).unwrap();
            if channel.recv().is_ok() {
                break channel;
            }
        };
        let (message, count) = (vec![7; message_bytes], BULK_BYTES / message_bytes);
        (0..count).for_each(|_| sender.post(&[&message]).unwrap());
        let mut sender = wait(sender, Duration::from_secs(8)).unwrap();
        assert!(sender.backlog_bytes() > 0, "the window never closed");
        sender.set_timeout(PATIENCE);
        std::thread::scope(|scope| {
            scope.spawn(|| sender.flush().unwrap());
            (0..count).for_each(|_| assert!(*reader.recv().unwrap() == *message));
        });
    };
    std::thread::scope(|scope| {
        for wait in WAITS {
            scope.spawn(move || pause(wait, 1 << 20));
        }
        scope.spawn(|| pause(away, 1 << 20));
        scope.spawn(|| pause(away, 512));
    });
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_a_silent_host_is_noticed_in_about_the_time_out() {
    // The bytes posted before the host goes silent, and after.
    const TRAFFIC: [(usize, usize); 4] = [(0, 0), (0, 8), (0, BULK_BYTES), (BULK_BYTES, 0)];
    in_own_network(|| {
        let config = config("tcp").token("sesame");
        let config = config.timeout(Duration::from_secs(3));
        let listener = on_far_host(|| Listener::bind(&format!("{FAR}:0"), &config).unwrap());
        let post = |channel: &mut Channel, bytes: usize| {
            if bytes > 0 {
                channel.post(&[&vec![7; bytes]]).unwrap();
            }
        };
        let (mut cases, mut readers) = (Vec::new(), Vec::new());
        for (number, wait) in WAITS.into_iter().enumerate() {
            for (before, after) in TRAFFIC {
                let client = connect(listener.local_addr(), &config).unwrap();
                let server = listener.accept(PATIENCE).unwrap();
                let (mut sender, reader) = match number {
                    1 => (server, client),
                    _ => (client, server),
                };
                post(&mut sender, before);
                readers.push(reader);
                cases.push((sender, wait, after, format!("{number} {before} {after}")));
            }
        }
        // Long enough for the windows to close.
        std::thread::sleep(Duration::from_secs(1));
        cut_off_far_host();
        std::thread::scope(|scope| {
            for (mut sender, wait, after, case) in cases {
                scope.spawn(move || {
                    post(&mut sender, after);
                    let error = wait(sender, PATIENCE).expect_err(&case);
                    assert_eq!(error.kind(), ErrorKind::PeerDied, "{case}: {error}");
                });
            }
        });
    });
}
