//! Cases about moving messages between two channels.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::{BRIEFLY, SMALL_RING_BYTES, Suite, both, check, expect_error, fill, fill_up, pattern};
use crate::{Channel, ErrorKind, Result};

/// Streams messages of these lengths from one channel to the other.
fn stream(from: &mut Channel, to: &mut Channel, lens: &[usize]) -> Result<()> {
    let numbered = || lens.iter().copied().enumerate();
    both(
        || numbered().try_for_each(|(seed, len)| from.send(&pattern(len, seed))),
        || {
            numbered()
                .try_for_each(|(seed, len)| to.recv().map(|message| check(&message, len, seed)))
        },
    )
    .map(drop)
}

pub(super) fn messages_arrive_in_order(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let lens: Vec<_> = (0..suite.scaled(20_000)).map(|n| n % 131).collect();
    stream(&mut client, &mut server, &lens)?;
    stream(&mut server, &mut client, &lens)?;
    assert!(client.try_recv()?.is_none() && server.try_recv()?.is_none());
    Ok(())
}

pub(super) fn every_size_arrives_intact(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let record = client.max_in_place_bytes();
    let edges = (0..=20)
        .map(|power| 1 << power)
        .chain([56, record, 2 * record]);
    let mut lens: Vec<usize> = edges.flat_map(|edge| [edge - 1, edge, edge + 1]).collect();
    lens.retain(|&len| len < suite.max_bytes);
    stream(&mut server, &mut client, &lens)?;
    lens.extend([suite.max_bytes, 0, 5]);
    stream(&mut client, &mut server, &lens)
}

pub(super) fn the_ring_wraps_around(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.small_ring().pair()?;
    let mut random = fastrand::Rng::with_seed(7);
    let mut len = || match random.u8(..8) {
        0 => random.usize(..2 * SMALL_RING_BYTES),
        1..4 => random.usize(..SMALL_RING_BYTES / 4),
        _ => random.usize(..100),
    };
    let lens: Vec<_> = (0..suite.scaled(3000)).map(|_| len()).collect();
    stream(&mut client, &mut server, &lens)
}

pub(super) fn a_full_ring_is_back_pressure(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let count = fill_up(&mut client, 3000, suite.timeout())?;
    assert!(client.backlog_bytes() > 0);
    both(
        || client.flush(),
        || (0..count).try_for_each(|seed| server.recv().map(|message| check(&message, 3000, seed))),
    )?;
    assert_eq!(client.backlog_bytes(), 0);
    Ok(())
}

pub(super) fn both_sides_send_large_messages_at_once(suite: &Suite) -> Result<()> {
    let (client, server) = suite.pair()?;
    let len = suite.max_bytes.min(16 << 20);
    let side = |mut channel: Channel, own: usize, other: usize| {
        channel.send(&pattern(len, own))?;
        channel.send(&pattern(9, own + 1))?;
        channel.send(&pattern(len, own + 2))?;
        for (index, len) in [len, 9, len].into_iter().enumerate() {
            check(&channel.recv()?, len, other + index);
        }
        Ok(channel)
    };
    both(|| side(client, 0, 10), || side(server, 10, 0)).map(drop)
}

pub(super) fn posts_and_reservations_keep_their_order(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.small_ring().pair()?;
    let len = |seed: usize| [0, 13, 2500, 3 * SMALL_RING_BYTES + 1, 64, 5001, 4000][seed % 7];
    let count = suite.scaled(700);
    let send = || {
        for seed in 0..count {
            let bytes = pattern(len(seed), seed);
            match seed % 5 {
                0 => {
                    let (head, rest) = bytes.split_at(bytes.len() / 3);
                    client.post(&[head, &[], rest])?;
                }
                1 => client.post(&bytes.chunks(101).collect::<Vec<_>>())?,
                2 => client.post_with(bytes.len(), |room| fill(room, seed))?,
                3 => {
                    client.reserve(len(seed + 1))?.fill(0xff);
                    let mut room = client.reserve(bytes.len())?;
                    fill(&mut room, seed);
                    room.commit()?;
                }
                _ => client.send(&bytes)?,
            }
        }
        client.flush()
    };
    let receive = || {
        (0..count).try_for_each(|seed| {
            server
                .recv()
                .map(|message| check(&message, len(seed), seed))
        })
    };
    both(send, receive).map(drop)
}

pub(super) fn requests_are_served_from_a_private_copy(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let record = client.max_in_place_bytes();
    let lens = [5, record / 4 + 1, 0, record, 2 * record + 3, 64, record / 2];
    let requests = || lens.into_iter().cycle().take(2 * lens.len()).enumerate();
    let ask = || {
        for (seed, len) in requests() {
            match seed % 2 {
                0 => client.post_pipelined(&[&pattern(len, seed)])?,
                _ => client.post(&[&pattern(len, seed)])?,
            }
        }
        requests().try_for_each(|(seed, len)| client.recv().map(|reply| check(&reply, len, seed)))
    };
    let answer = || {
        let deadline = Instant::now() + suite.timeout();
        for (seed, len) in requests() {
            // A send that has to wait takes in later requests, which must not disturb this one.
            let echo = |request: &[u8], server: &mut Channel| {
                server.send(request).map(|()| check(request, len, seed))
            };
            while server.try_serve(echo)?.transpose()?.is_none() {
                assert!(Instant::now() < deadline, "request {seed} did not arrive");
                thread::yield_now();
            }
        }
        Ok(())
    };
    both(ask, answer).map(drop)
}

pub(super) fn a_timed_out_send_leaves_no_partial_message(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    client.set_timeout(BRIEFLY);
    let text = expect_error(client.send(&vec![0; 64 << 20]), ErrorKind::TimedOut);
    assert!(text.contains(client.peer()), "{text}");
    expect_error(server.recv_timeout(Some(BRIEFLY)), ErrorKind::TimedOut);
    client.set_timeout(suite.timeout());
    stream(&mut client, &mut server, &[3, suite.max_bytes.min(1 << 20)])
}

pub(super) fn an_oversized_message_is_refused(suite: &Suite) -> Result<()> {
    let mut suite = suite.clone();
    suite.server = suite.server.max_message_bytes(1000);
    let (mut client, mut server) = suite.pair()?;
    expect_error(client.send(&[0; 1001]), ErrorKind::TooLarge);
    expect_error(client.post(&[&[0; 1000], &[0]]), ErrorKind::TooLarge);
    expect_error(server.reserve(usize::MAX), ErrorKind::TooLarge);
    stream(&mut client, &mut server, &[1000])
}

pub(super) fn sleepers_are_woken(suite: &Suite) -> Result<()> {
    for suite in [suite.sleeping(), suite.clone()] {
        let (mut client, mut server) = suite.pair()?;
        let count = suite.scaled(1000);
        let ping = || {
            for seed in 0..count {
                // Around the moment at which the other side gives up spinning.
                thread::sleep(
                    Duration::from_micros(seed as u64 % 50 * 10) * u32::from(seed % 3 == 0),
                );
                client.send(&pattern(8, seed))?;
                check(&client.recv()?, 8, seed);
            }
            Ok(())
        };
        let pong = || {
            (0..count).try_for_each(|_| {
                let message = server.recv()?.to_vec();
                server.send(&message)
            })
        };
        let start = std::time::Instant::now();
        both(ping, pong)?;
        // A call looks once more at its deadline, which would hide a lost wake-up.
        assert!(start.elapsed() < suite.timeout(), "a wake-up was lost");
    }
    Ok(())
}

pub(super) fn split_halves_work_at_once(suite: &Suite) -> Result<()> {
    let suite = suite.small_ring().sleeping();
    let (client, mut server) = suite.pair()?;
    let (mut sender, mut receiver) = client.split()?;
    let (count, len) = (suite.scaled(500), |seed: usize| {
        seed * 977 % (3 * SMALL_RING_BYTES)
    });
    let echo = || {
        (0..count).try_for_each(|_| {
            let message = server.recv()?.to_vec();
            server.send(&message)
        })
    };
    let send = || (0..count).try_for_each(|seed| sender.send(&pattern(len(seed), seed)));
    let receive = || {
        (0..count).try_for_each(|seed| {
            receiver
                .recv()
                .map(|message| check(&message, len(seed), seed))
        })
    };
    both(echo, || both(send, receive))?;
    let wait = || Ok(expect_error(receiver.recv(), ErrorKind::Closed));
    both(wait, || sender.close())?;
    expect_error(server.recv(), ErrorKind::Closed);
    Ok(())
}

pub(super) fn descriptors_pass_or_are_refused(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let (mut reader, writer) = io::pipe().expect("a pipe opens");
    if client.can_pass_fds() {
        server.post_fds(&[writer.as_fd(); 2])?;
        server.post_fds(&[writer.as_fd()])?;
        stream(&mut server, &mut client, &[1])?;
        for fd in client.take_fds(1)?.into_iter().chain(client.take_fds(2)?) {
            fs::File::from(fd)
                .write_all(b"x")
                .expect("a passed descriptor works");
        }
        reader
            .read_exact(&mut [0; 3])
            .expect("three bytes were written");
        expect_error(client.take_fds(1), ErrorKind::Protocol);
    } else {
        expect_error(server.post_fds(&[writer.as_fd()]), ErrorKind::Unsupported);
        expect_error(client.take_fds(1), ErrorKind::Unsupported);
    }
    stream(&mut server, &mut client, &[1])
}
