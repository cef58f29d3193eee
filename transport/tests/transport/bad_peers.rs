//! A peer that breaks the rules loses its own connection, and nothing else.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::time::Duration;

use sparsewire_transport::{ErrorKind, connect};

use crate::process::{alone, open_descriptors, ring_mappings};
use crate::raw::{Raw, record};
use crate::{PATIENCE, assert_fails, bind, config, pair};

#[test]
fn scribbling_on_a_ring_ends_only_that_connection() {
    alone(
        "bad_peers::scribbling_on_a_ring_ends_only_that_connection",
        || {
            let config = config("shm").ring_bytes(4096);
            let (mut bystander, mut served) = pair(&config);
            let others = ring_mappings();
            let scribbled = |word: u64| {
                let channels = pair(&config);
                let ring = ring_mappings()
                    .into_iter()
                    .find(|ring| !others.contains(ring))
                    .unwrap();
                for address in ring.step_by(8) {
                    // SAFETY: it lies in a writable mapping, which `channels` keeps alive.
                    unsafe {
                        std::ptr::with_exposed_provenance_mut::<u64>(address).write_volatile(word)
                    };
                }
                channels
            };
            // The first record's mark, with a length far past the ring's end.
            let (mut client, mut server) = scribbled(0x8000_0000_0fff_ffff);
            assert_fails(server.recv(), ErrorKind::Protocol, "corrupted");
            assert!(client.recv().is_err());
            drop((client, server));

            // A tail ahead of the head.
            let (_client, mut server) = scribbled(u64::MAX);
            assert_fails(
                (0..100).try_for_each(|_| server.send(&[0; 500])),
                ErrorKind::Protocol,
                "corrupted",
            );

            bystander.send(b"fine").unwrap();
            assert_eq!(&*served.recv().unwrap(), b"fine");
        },
    );
}

#[test]
fn bad_tcp_frames_are_errors_that_follow_the_good_ones() {
    let listener = bind(&config("tcp").max_message_bytes(40_000));
    let fragments = |tags: &[u8]| {
        tags.iter()
            .flat_map(|&tag| record(tag, &[0; 16_000]))
            .collect()
    };
    for (bytes, kind) in [
        (vec![0xff; 8], ErrorKind::Protocol),
        (record(0, &[0; (1 << 14) + 1]), ErrorKind::Protocol),
        (record(7, b"unknown tag"), ErrorKind::Protocol),
        (record(3, b"an end without a start"), ErrorKind::Protocol),
        (fragments(&[1, 2, 2]), ErrorKind::TooLarge),
        (record(0, b"cut short")[..12].to_vec(), ErrorKind::PeerDied),
    ] {
        let mut raw = Raw::establish(listener.local_addr(), "");
        raw.send(&[record(0, b"good"), bytes].concat());
        drop(raw);
        let mut server = listener.accept(PATIENCE).unwrap();
        assert_eq!(&*server.recv().unwrap(), b"good");
        assert_fails(server.recv(), kind, "127.0.0.1");
    }
}

#[test]
fn a_blocked_sender_takes_in_only_so_much() {
    for transport in crate::TRANSPORTS {
        let config = config(transport).max_message_bytes(1 << 20);
        let listener = bind(&config);
        let channels = [
            connect(listener.local_addr(), &config).unwrap(),
            listener.accept(PATIENCE).unwrap(),
        ];
        let floods = channels.map(|mut channel| {
            std::thread::spawn(move || {
                channel.set_timeout(Duration::from_millis(200));
                let flood = (0..2048).try_for_each(|_| channel.send(&[0; 64 << 10]));
                (flood, channel)
            })
        });
        for (flood, _channel) in floods.map(|flood| flood.join().unwrap()) {
            assert_fails(flood, ErrorKind::TimedOut, transport);
        }
    }
}

#[test]
fn descriptors_that_nobody_asked_for_stay_out_of_the_process() {
    alone(
        "bad_peers::descriptors_that_nobody_asked_for_stay_out_of_the_process",
        || {
            let (mut client, mut server) = pair(&config("shm"));
            let file = tempfile::tempfile().unwrap();
            assert_fails(
                client.post_fds(&[file.as_fd(); 201]),
                ErrorKind::TooLarge,
                "200",
            );
            let before = open_descriptors();
            assert_fails(
                (0..100_000).try_for_each(|_| client.post_fds(&[file.as_fd(); 2])),
                ErrorKind::Io,
                "shm",
            );
            client.send(b"still works").unwrap();
            server.recv().unwrap();
            assert!(open_descriptors() <= before);
            assert_eq!(server.take_fds(3).unwrap().len(), 3);
        },
    );
}
