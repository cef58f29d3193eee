//! Sends every message back, for any number of clients, from one thread.
//!
//! ```text
//! cargo run --bin echo-server 127.0.0.1:7070
//! ```

use std::time::Duration;

use sparsewire_transport::{Channel, Config, ErrorKind, Event, Listener, Poller, Result};

fn main() -> anyhow::Result<()> {
    let addr = std::env::args().nth(1).unwrap_or("127.0.0.1:7070".into());
    let config = Config::from_env()?;
    let mut poller = Poller::new(&config)?;
    let acceptor = Listener::bind(&addr, &config)?.serve(vec![poller.handle()])?;
    println!("listening on {}", acceptor.local_addr());

    let (mut events, mut copy) = (Vec::new(), Vec::new());
    loop {
        poller.poll(&mut events, Duration::MAX)?;
        for &event in &events {
            match event {
                Event::Readable(id) => {
                    let Some(channel) = poller.channel(id) else {
                        continue;
                    };
                    match echo(channel, &mut copy) {
                        // A client that does not read its replies gets no more of them.
                        Ok(()) if channel.backlog_bytes() > 0 => poller.pause(id),
                        Ok(()) => {}
                        Err(error) => {
                            if error.kind() != ErrorKind::Closed {
                                eprintln!("{error}");
                            }
                            poller.remove(id);
                        }
                    }
                }
                Event::Drained(id) => poller.resume(id),
                _ => {}
            }
        }
    }
}

fn echo(channel: &mut Channel, copy: &mut Vec<u8>) -> Result<()> {
    match channel.try_recv()? {
        Some(message) => (*message).clone_into(copy),
        None => return Ok(()),
    }
    channel.post(&[copy])
}
