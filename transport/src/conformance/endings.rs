//! Cases about how a connection ends.

use std::thread;
use std::time::Instant;

use super::{BRIEFLY, Suite, both, check, expect_error, fill_up, pattern};
use crate::{Channel, ErrorKind, Event, Poller, Result};

pub(super) fn a_close_follows_the_last_message(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let lens = [0, 100, suite.max_bytes.min(4 << 20), 7];
    server.send(b"never read")?;
    for (seed, len) in lens.into_iter().enumerate() {
        client.post(&[&pattern(len, seed)])?;
    }
    let receive = || {
        for (seed, len) in lens.into_iter().enumerate() {
            check(&server.recv()?, len, seed);
        }
        let text = expect_error(server.recv(), ErrorKind::Closed);
        assert!(text.contains(server.peer()), "{text}");
        expect_error(server.try_recv(), ErrorKind::Closed);
        expect_error(server.send(b"late"), ErrorKind::Closed);
        server.close()
    };
    both(|| client.close(), receive).map(drop)
}

pub(super) fn a_close_wakes_a_receiver_and_fails_a_sender(suite: &Suite) -> Result<()> {
    let drop_soon = |channel: Channel| {
        thread::sleep(BRIEFLY);
        drop(channel);
        Ok(())
    };
    let start = Instant::now();
    let (client, mut server) = suite.pair()?;
    both(
        || drop_soon(client),
        || Ok(expect_error(server.recv(), ErrorKind::Closed)),
    )?;

    let (mut client, server) = suite.pair()?;
    both(
        || drop_soon(server),
        || {
            Ok(expect_error(
                client.send(&vec![0; 64 << 20]),
                ErrorKind::Closed,
            ))
        },
    )?;
    assert!(start.elapsed() < suite.timeout(), "a wake-up was lost");

    let (mut client, server) = suite.pair()?;
    drop(server);
    while let Ok(None) = client.try_recv() {
        assert!(
            start.elapsed() < suite.timeout(),
            "try_recv does not see the close"
        );
        thread::sleep(BRIEFLY / 10);
    }
    expect_error(client.try_recv(), ErrorKind::Closed);
    Ok(())
}

pub(super) fn losing_messages_is_not_a_clean_close(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let count = fill_up(&mut client, 3000, suite.timeout())?;
    drop(client);
    for seed in 0..count {
        match server.recv() {
            Ok(message) => check(&message, 3000, seed),
            failed => {
                expect_error(failed, ErrorKind::PeerDied);
                return Ok(());
            }
        }
    }
    panic!("messages that never left the backlog arrived");
}

/// Opens three channels, and on each sends two messages and the start of a third.
pub(super) fn play_the_victim(suite: &Suite, addr: &str) -> Result<()> {
    let large = vec![0; 64 << 20];
    let mut channels = Vec::new();
    for _ in 0..3 {
        let mut channel = suite.connect(addr)?;
        channel.send(&pattern(10, 0))?;
        channel.send(&pattern(5000, 1))?;
        channel.recv()?;
        channels.push(channel);
    }
    let mut signal = suite.connect(addr)?;
    let send = |channel: &mut Channel| {
        channel.set_timeout(4 * BRIEFLY);
        expect_error(channel.send(&large), ErrorKind::TimedOut);
    };
    channels.iter_mut().for_each(send);
    signal.send(b"kill me")?;
    signal.recv().map(drop)
}

pub(super) fn a_peer_killed_mid_message_is_a_death(suite: &Suite) -> Result<()> {
    let listener = suite.bind()?;
    let peer = suite.start_peer(listener.local_addr());
    let accept = || {
        let mut channel = listener.accept(suite.timeout())?;
        channel.send(b"next").map(|()| channel)
    };
    let (mut asleep, mut unread, polled) = (accept()?, accept()?, accept()?);
    let mut signal = listener.accept(suite.timeout())?;
    signal.recv()?;
    let mut poller = Poller::new(&suite.server)?;
    let id = poller.insert(polled)?;

    let expect_two_and_a_death = |channel: &mut Channel| {
        check(&channel.recv()?, 10, 0);
        check(&channel.recv()?, 5000, 1);
        let text = expect_error(channel.recv(), ErrorKind::PeerDied);
        assert!(text.contains(channel.peer()), "{text}");
        expect_error(channel.send(b"late"), ErrorKind::PeerDied);
        Ok(())
    };
    let kill = || {
        thread::sleep(BRIEFLY);
        drop(peer);
        Ok(())
    };
    let start = Instant::now();
    both(kill, || expect_two_and_a_death(&mut asleep))?;
    expect_two_and_a_death(&mut unread)?;

    let (mut events, mut lens) = (Vec::new(), Vec::new());
    let error = loop {
        poller.poll(&mut events, suite.timeout())?;
        assert_eq!(events, [Event::Readable(id)]);
        match poller.channel(id).expect("it was inserted").try_recv() {
            Ok(message) => lens.extend(message.map(|message| message.len())),
            Err(error) => break error,
        }
    };
    assert_eq!((error.kind(), lens), (ErrorKind::PeerDied, vec![10, 5000]));
    assert!(start.elapsed() < suite.timeout(), "a wake-up was lost");
    Ok(())
}
