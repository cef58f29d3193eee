//! Sends each word to an `echo-server`, and prints what comes back.
//!
//! ```text
//! cargo run --bin echo-client 127.0.0.1:7070 hello world
//! ```

use anyhow::Context;
use sparsewire_transport::{Config, connect};

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let addr = args.next().context("usage: echo-client ADDR [WORD]...")?;
    let mut channel = connect(&addr, &Config::from_env()?)?;
    for skipped in channel.skipped() {
        println!("skipped {skipped}");
    }
    println!("connected over {}", channel.transport());
    for word in args {
        channel.send(word.as_bytes())?;
        println!("{}", String::from_utf8_lossy(&channel.recv()?));
    }
    Ok(channel.close()?)
}
