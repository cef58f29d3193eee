//! What a poller does whatever the backend.

use std::time::{Duration, Instant};

use sparsewire_transport::{Config, ErrorKind, Event, Poller, Spin, connect};

use crate::{PATIENCE, TRANSPORTS, assert_fails, bind, config, pair};

#[test]
fn a_wake_ends_the_current_or_the_next_poll_once() {
    let mut poller = Poller::new(&Config::default()).unwrap();
    let (handle, mut events, start) = (poller.handle(), Vec::new(), Instant::now());
    handle.wake();
    poller.poll(&mut events, PATIENCE).unwrap();
    for delay_us in (0..1000).step_by(10) {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_micros(delay_us));
                handle.wake();
            });
            poller.poll(&mut events, Duration::MAX).unwrap();
        });
    }
    assert!(start.elapsed() < PATIENCE);
    let start = Instant::now();
    poller.poll(&mut events, Duration::from_millis(20)).unwrap();
    assert!(start.elapsed() >= Duration::from_millis(20));
}

#[test]
fn an_index_is_reused_but_a_stale_id_matches_nothing() {
    let mut poller = Poller::new(&Config::default()).unwrap();
    let (first, second) = pair(&Config::default());
    let stale = poller.insert(first).unwrap();
    poller.remove(stale).unwrap();
    let fresh = poller.insert(second).unwrap();
    assert_eq!((stale.index(), fresh.index()), (0, 0));
    assert!(poller.channel(stale).is_none() && poller.remove(stale).is_none());
    assert!(poller.channel(fresh).is_some());
}

#[test]
fn new_channels_go_to_the_least_loaded_poller() {
    let config = Config::default();
    let mut pollers = [(); 2].map(|()| Poller::new(&config).unwrap());
    let (a, b) = pair(&config);
    pollers[0]
        .insert(a)
        .and_then(|_| pollers[0].insert(b))
        .unwrap();
    let acceptor = bind(&config)
        .serve(pollers.iter().map(Poller::handle).collect())
        .unwrap();
    let (mut clients, mut events, start) = (Vec::new(), Vec::new(), Instant::now());
    for expected in [[2, 1], [2, 2], [3, 2], [3, 3]] {
        clients.push(connect(acceptor.local_addr(), &config).unwrap());
        while pollers.iter().map(Poller::len).sum::<usize>() < 2 + clients.len() {
            assert!(start.elapsed() < PATIENCE);
            pollers
                .iter_mut()
                .for_each(|p| p.poll(&mut events, Duration::from_millis(1)).unwrap());
        }
        assert_eq!(pollers.each_ref().map(Poller::len), expected);
    }
}

#[test]
fn a_caller_that_seldom_polls_sees_the_end_at_its_next_poll() {
    for transport in TRANSPORTS {
        let mut poller = Poller::new(&Config::default()).unwrap();
        let (client, server) = pair(&config(transport));
        let (id, mut events) = (poller.insert(client).unwrap(), Vec::new());
        poller.poll(&mut events, Duration::ZERO).unwrap();
        server.close().unwrap();
        std::thread::sleep(Duration::from_millis(250));
        poller.poll(&mut events, Duration::ZERO).unwrap();
        assert_eq!(events, [Event::Readable(id)]);
        assert_fails(
            poller.channel(id).unwrap().try_recv(),
            ErrorKind::Closed,
            transport,
        );
    }
}

#[test]
fn a_busy_ring_starves_no_parked_ring_socket_or_ending() {
    let mut poller = Poller::new(&Config::default().spin(Spin::Never)).unwrap();
    let mut add = |transport| {
        let (client, server) = pair(&config(transport));
        (client, poller.insert(server).unwrap())
    };
    let [mut busy, mut ring, mut socket, leaver] = ["shm", "shm", "tcp", "shm"].map(&mut add);
    let mut events = Vec::new();
    poller.poll(&mut events, Duration::from_millis(5)).unwrap();
    // Never read, so every poll has something to report at once.
    busy.0.send(b"busy").unwrap();
    poller.poll(&mut events, PATIENCE).unwrap();
    assert_eq!(events, [Event::Readable(busy.1)]);

    ring.0.send(b"ring").unwrap();
    socket.0.send(b"socket").unwrap();
    drop(leaver.0);
    let start = Instant::now();
    while ![ring.1, socket.1, leaver.1]
        .iter()
        .all(|&id| events.contains(&Event::Readable(id)))
    {
        assert!(start.elapsed() < PATIENCE, "{events:?}");
        poller.poll(&mut events, PATIENCE).unwrap();
    }
}

#[test]
fn a_poller_with_idle_paused_and_blocked_channels_sleeps() {
    let cpu_time = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        Duration::try_from(time).unwrap()
    };
    let mut poller = Poller::new(&Config::default()).unwrap();
    let mut clients = Vec::new();
    for transport in TRANSPORTS {
        let [idle, mut paused, blocked] = [(); 3].map(|()| {
            let (client, server) = pair(&config(transport));
            (client, poller.insert(server).unwrap())
        });
        poller.pause(paused.1);
        (0..200).for_each(|_| paused.0.send(b"unread").unwrap());
        poller
            .channel(blocked.1)
            .unwrap()
            .post(&[&vec![0; 32 << 20]])
            .unwrap();
        clients.extend([idle, paused, blocked]);
    }
    let mut events = Vec::new();
    poller
        .poll(&mut events, Duration::from_millis(300))
        .unwrap();
    let before = cpu_time();
    poller.poll(&mut events, Duration::from_secs(1)).unwrap();
    assert_eq!(events, []);
    assert!(cpu_time() - before < Duration::from_millis(50));
}
