//! Cases about registered buffers, which a transport uses in place or else copies.

use std::thread;
use std::time::{Duration, Instant};

use super::{BRIEFLY, SMALL_RING_BYTES, Suite, both, check, expect_error, fill, pattern};
use crate::{ErrorKind, Event, Poller, RegisteredBuffer, Result};

pub(super) fn messages_from_a_buffer_keep_their_order(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.small_ring().pair()?;
    // The lengths of a header and of what follows it.
    let shapes = [
        (0, 1),
        (24, 0),
        (0, 0),
        (13, 5000),
        (SMALL_RING_BYTES + 1, 9),
        (24, suite.max_bytes.min(4 << 20)),
    ];
    let lens = || {
        shapes
            .iter()
            .map(|(header, rest)| header + rest)
            .enumerate()
    };
    let mut buffer = RegisteredBuffer::new(lens().map(|(_, len)| len).sum())?;
    expect_error(
        client.post_from(&[], &buffer, 0..buffer.len() + 1),
        ErrorKind::Config,
    );
    let send = || {
        for round in [0, 100] {
            let mut messages = Vec::new();
            lens().for_each(|(seed, len)| messages.extend(pattern(len, round + seed)));
            buffer.bytes_mut()?.copy_from_slice(&messages);
            let mut at = 0;
            for (header, rest) in shapes {
                client.post_from(
                    &messages[at..][..header],
                    &buffer,
                    at + header..at + header + rest,
                )?;
                client.post(&[&pattern(7, round)])?;
                at += header + rest;
            }
            client.reclaim(&buffer)?;
        }
        client.flush()
    };
    let receive = || {
        for round in [0, 100] {
            for (seed, len) in lens() {
                check(&server.recv()?, len, round + seed);
                check(&server.recv()?, 7, round);
            }
        }
        Ok(())
    };
    both(send, receive).map(drop)
}

pub(super) fn granted_writes_precede_later_messages(suite: &Suite) -> Result<()> {
    let (mut client, server) = suite.small_ring().pair()?;
    let len = suite.max_bytes.min(3 << 20);
    let mut target = RegisteredBuffer::new(len + 16)?;
    let granted = client.grant(&mut target, 8..8 + len, suite.timeout());
    if !client.can_grant() {
        expect_error(granted, ErrorKind::Unsupported);
        expect_error(client.post_write(&[0; 24], 0, b"x"), ErrorKind::Unsupported);
        assert!(target.is_idle());
        return client.send(b"still usable");
    }
    let grant = granted?;
    expect_error(target.bytes(), ErrorKind::Busy);
    expect_error(client.post_from(&[], &target, 0..1), ErrorKind::Busy);

    client.send(grant.token())?;

    let mut poller = Poller::new(&suite.sleeping().server)?;
    let id = poller.insert(server)?;
    let serve = || {
        let channel = poller.channel(id).expect("it was inserted");
        let token = channel.recv()?.to_vec();
        let mut source = RegisteredBuffer::new(len)?;
        fill(source.bytes_mut()?, 1);
        expect_error(channel.post_write(&token[1..], 0, b"x"), ErrorKind::Config);
        expect_error(channel.post_write(&token, len, b"x"), ErrorKind::TooLarge);
        expect_error(
            channel.post_write_from(&token, 1, &source, 0..len),
            ErrorKind::TooLarge,
        );
        let cut = len / 4 + 1;
        channel.post_write(&token, 0, &source.bytes()?[..cut])?;
        channel.post_write_from(&token, cut, &source, cut..len - 3)?;
        channel.post_write(&token, len - 3, &source.bytes()?[len - 3..])?;
        channel.post(&[b"written"])?;
        // What is still to be sent keeps its memory.
        drop(source);
        let mut events = Vec::new();
        while !events.contains(&Event::Readable(id)) {
            poller.poll(&mut events, suite.timeout())?;
            assert!(!events.is_empty(), "a wake-up was lost");
        }
        Ok(())
    };
    let fetch = || {
        assert_eq!(&*client.recv()?, b"written");
        grant.revoke()?;
        let bytes = target.bytes()?;
        check(&bytes[8..][..len], len, 1);
        assert_eq!([&bytes[..8], &bytes[8 + len..]], [[0; 8]; 2]);
        client.send(b"thanks")
    };
    both(serve, fetch).map(drop)
}

pub(super) fn a_revoked_grant_lets_nothing_in(suite: &Suite) -> Result<()> {
    for times_out in [false, true] {
        let (mut client, mut server) = suite.pair()?;
        let mut target = RegisteredBuffer::new(4096)?;
        let granted = client.grant(
            &mut target,
            0..4096,
            if times_out { BRIEFLY } else { suite.timeout() },
        );
        if !client.can_grant() {
            expect_error(granted, ErrorKind::Unsupported);
            continue;
        }
        let (grant, start) = (granted?, Instant::now());
        let token = *grant.token();
        let expired = times_out.then_some(grant);
        while !target.is_idle() {
            assert!(
                times_out && start.elapsed() < suite.timeout(),
                "the grant is still open"
            );
            thread::sleep(Duration::from_millis(5));
        }
        let written = server.post_write(&token, 0, &[1; 4096]);
        let text = expect_error(
            written.and_then(|()| server.recv().map(drop)),
            ErrorKind::Io,
        );
        assert!(text.contains("revoked"), "{text}");
        assert!(
            client
                .recv()
                .is_err_and(|error| error.kind() != ErrorKind::TimedOut)
        );
        assert!(target.bytes()? == [0; 4096]);
        expired
            .into_iter()
            .for_each(|grant| drop(expect_error(grant.revoke(), ErrorKind::TimedOut)));
    }
    Ok(())
}
