//! What a forked child can and cannot do with its parent's handles.

use std::io::{Read, Write};
use std::time::Duration;

use sparsewire_transport::{Config, ErrorKind, Listener, Poller, connect};

use crate::process::{alone, fork, open_descriptors, ring_mappings};
use crate::{PATIENCE, TRANSPORTS, assert_fails, bind, config, pair};

#[test]
fn a_child_gets_nothing_fails_clearly_and_can_connect_by_itself() {
    alone(
        "fork::a_child_gets_nothing_fails_clearly_and_can_connect_by_itself",
        || {
            for transport in TRANSPORTS {
                let (config, dir) = (config(transport), tempfile::tempdir().unwrap());
                let descriptors = open_descriptors();
                let addr = format!("unix:{}/socket", dir.path().display());
                let listener = Listener::bind(&addr, &config).unwrap();
                let (mut client, server) = pair(&config);
                let mut poller = Poller::new(&config).unwrap();
                let id = poller.insert(server).unwrap();
                let (to_split, other) = pair(&config);
                client.send(b"before").unwrap();
                let mut handles =
                    Some((client, poller, listener, to_split.split().unwrap(), other));

                let child = fork(|| {
                    assert_eq!((open_descriptors(), ring_mappings()), (descriptors, vec![]));
                    // Its descriptors reuse the parent's numbers, which dropping must not close.
                    let mut own = connect(&addr, &config).unwrap();
                    let (mut client, mut poller, listener, (mut sender, mut receiver), other) =
                        handles.take().unwrap();
                    let forked = |result| assert_fails::<()>(result, ErrorKind::Forked, "fork");
                    forked(client.send(b"x"));
                    forked(client.post(&[b"x"]));
                    forked(client.reserve(1).map(drop));
                    forked(client.recv().map(drop));
                    forked(client.try_recv().map(drop));
                    forked(client.take_fds(1).map(drop));
                    forked(client.flush());
                    forked(client.close());
                    forked(sender.send(b"x"));
                    forked(receiver.recv().map(drop));
                    forked(listener.accept(Duration::ZERO).map(drop));
                    forked(poller.poll(&mut Vec::new(), Duration::ZERO));
                    forked(poller.channel(id).unwrap().try_recv().map(drop));
                    forked(poller.handle().connect(&addr, &config).map(drop));
                    forked(Poller::new(&config).unwrap().insert(other).map(drop));
                    poller.handle().wake();
                    drop((poller.remove(id), poller, listener, sender, receiver));
                    own.send(b"child").unwrap();
                    own.close().unwrap();
                });
                assert!(child.wait().success());

                let (mut client, mut poller, listener, ..) = handles.unwrap();
                assert_eq!(
                    &*listener.accept(PATIENCE).unwrap().recv().unwrap(),
                    b"child"
                );
                connect(&addr, &config).unwrap();
                client.send(b"after").unwrap();
                let server = poller.channel(id).unwrap();
                assert_eq!(&*server.recv().unwrap(), b"before");
                assert_eq!(&*server.recv().unwrap(), b"after");
                // So that no handshake's descriptors are in the next round's count.
                listener.accept(PATIENCE).unwrap();
                drop((client, poller, listener));
                await_descriptors(descriptors);
            }
        },
    );
}

/// Handshake threads let go of their sockets a moment after they have handed over the channel.
fn await_descriptors(count: usize) {
    let start = std::time::Instant::now();
    while open_descriptors() > count {
        assert!(start.elapsed() < PATIENCE, "descriptors leaked");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_surviving_child_does_not_hide_its_parents_death() {
    alone(
        "fork::a_surviving_child_does_not_hide_its_parents_death",
        || {
            for transport in TRANSPORTS {
                let listener = bind(&config(transport));
                let (mut reader, mut writer) = std::io::pipe().unwrap();
                let parent = fork(|| {
                    let mut channel = connect(listener.local_addr(), &config(transport)).unwrap();
                    let _survivor = fork(|| reader.read_exact(&mut [0]).unwrap());
                    channel.send(b"forked").unwrap();
                    channel.recv().unwrap();
                });
                let mut channel = listener.accept(PATIENCE).unwrap();
                channel.recv().unwrap();
                drop(parent);
                assert_fails(channel.recv(), ErrorKind::PeerDied, "127.0.0.1");
                writer.write_all(b"x").unwrap();
            }
        },
    );
}

#[test]
fn connections_leave_no_descriptor_or_mapping_behind() {
    alone(
        "fork::connections_leave_no_descriptor_or_mapping_behind",
        || {
            let descriptors = open_descriptors();
            let mut poller = Poller::new(&Config::default()).unwrap();
            for round in 0..200 {
                let (client, server) = pair(&config(TRANSPORTS[round % 2]));
                let id = poller.insert(server).unwrap();
                drop((client.split().unwrap(), poller.remove(id)));
            }
            drop(poller);
            await_descriptors(descriptors);
            assert_eq!(ring_mappings(), []);
        },
    );
}
