//! Cases about channels in a poller.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use super::{BRIEFLY, Suite, both, check, expect_error, fill_up, pattern};
use crate::{Channel, ErrorKind, Event, Poller, Result};

/// The next events. A poll that comes back empty has slept through a wake-up.
fn next_events(poller: &mut Poller, suite: &Suite) -> Result<Vec<Event>> {
    let (mut events, start) = (Vec::new(), Instant::now());
    poller.poll(&mut events, suite.timeout())?;
    assert!(start.elapsed() < suite.timeout(), "a wake-up was lost");
    Ok(events)
}

pub(super) fn a_poller_echoes_for_many_channels(suite: &Suite) -> Result<()> {
    const CLIENTS: usize = 6;
    for suite in [suite.small_ring(), suite.small_ring().sleeping()] {
        let mut poller = Poller::new(&suite.server)?;
        let acceptor = suite.bind()?.serve(vec![poller.handle()])?;
        let serve = || {
            let (mut accepted, mut closed) = (0, 0);
            while closed < CLIENTS {
                for event in next_events(&mut poller, &suite)? {
                    accepted += usize::from(matches!(event, Event::Accepted(_)));
                    let Event::Readable(id) = event else { continue };
                    let channel = poller.channel(id).expect("an event names a channel");
                    match channel
                        .try_recv()
                        .map(|message| message.map(|m| m.to_vec()))
                    {
                        Ok(Some(message)) => channel.post(&[&message])?,
                        Ok(None) => {}
                        failed => {
                            expect_error(failed, ErrorKind::Closed);
                            closed += usize::from(poller.remove(id).is_some());
                        }
                    }
                }
            }
            assert_eq!(accepted, CLIENTS);
            Ok(())
        };
        let clients = || {
            let connected = (0..CLIENTS).map(|_| suite.connect(acceptor.local_addr()));
            let mut channels = connected.collect::<Result<Vec<_>>>()?;
            for round in 0..suite.scaled(200) {
                // Some sit out long enough to be parked.
                let active = &mut channels[..1 + round / 3 % CLIENTS];
                let len = round * 1499 % 40_000;
                for (index, channel) in active.iter_mut().enumerate() {
                    channel.send(&pattern(len, round + index))?;
                }
                for (index, channel) in active.iter_mut().enumerate() {
                    check(&channel.recv()?, len, round + index);
                }
            }
            channels.into_iter().try_for_each(Channel::close)
        };
        both(serve, clients)?;
    }
    Ok(())
}

pub(super) fn a_poller_drains_a_backlog(suite: &Suite) -> Result<()> {
    let (mut client, mut server) = suite.pair()?;
    let count = fill_up(&mut client, 3000, suite.timeout())?;
    let mut poller = Poller::new(&suite.sleeping().client)?;
    let id = poller.insert(client)?;
    let receive = || {
        thread::sleep(BRIEFLY);
        (0..count).try_for_each(|seed| server.recv().map(|message| check(&message, 3000, seed)))
    };
    let ((), events) = both(receive, || next_events(&mut poller, suite))?;
    assert_eq!(events, [Event::Drained(id)]);
    assert_eq!(
        poller.channel(id).expect("it was inserted").backlog_bytes(),
        0
    );
    Ok(())
}

pub(super) fn a_paused_channel_reports_only_its_end(suite: &Suite) -> Result<()> {
    let (mut client, server) = suite.pair()?;
    let mut poller = Poller::new(&suite.server)?;
    let id = poller.insert(server)?;
    poller.pause(id);
    client.send(&pattern(8, 0))?;
    let mut events = Vec::new();
    poller.poll(&mut events, BRIEFLY)?;
    assert_eq!(events, []);

    poller.resume(id);
    for _ in 0..2 {
        assert_eq!(next_events(&mut poller, suite)?, [Event::Readable(id)]);
    }
    poller.pause(id);
    poller.poll(&mut events, BRIEFLY)?;
    assert_eq!(events, []);

    client.close()?;
    assert_eq!(next_events(&mut poller, suite)?, [Event::Readable(id)]);
    let mut server = poller.remove(id).expect("it was inserted");
    check(&server.recv()?, 8, 0);
    expect_error(server.recv(), ErrorKind::Closed);
    Ok(())
}

/// Two channels are made for one poller, which sleeps on their group while another thread blocks on
/// the one that it does not hold.
pub(super) fn a_channel_works_outside_its_poller(suite: &Suite) -> Result<()> {
    let suite = suite.sleeping();
    let listener = suite.bind()?;
    let mut poller = Poller::new(&suite.client)?;
    let handle = poller.handle();
    let pair = || {
        let client = suite.checked(handle.connect(listener.local_addr(), &suite.client)?);
        listener
            .accept(suite.timeout())
            .map(|server| (client, server))
    };
    let ((inside, _quiet), (mut outside, mut server)) = (pair()?, pair()?);
    poller.insert(inside)?;
    let (count, is_done) = (suite.scaled(300), AtomicBool::new(false));
    let sleep = || {
        while !is_done.load(Ordering::Acquire) {
            assert_eq!(next_events(&mut poller, &suite)?, []);
        }
        Ok(())
    };
    let answer = || {
        (0..count).try_for_each(|seed| {
            server
                .recv()
                .map(drop)
                .and_then(|()| server.send(&pattern(8, seed)))
        })
    };
    let ask = || {
        (0..count).try_for_each(|seed| {
            outside
                .send(b"?")
                .and_then(|()| outside.recv().map(|m| check(&m, 8, seed)))
        })
    };
    let talk = || {
        let talked = both(answer, ask);
        is_done.store(true, Ordering::Release);
        handle.wake();
        talked
    };
    both(sleep, talk).map(drop)
}
