//! An 8-byte round trip between two processes over iceoryx2's publish-subscribe, both spinning.
//!
//! `iceoryx2-ping FOLDER echo` answers until told to stop. `iceoryx2-ping FOLDER SECONDS BURST`
//! measures, prints JSON, and tells it to. Both keep their files in FOLDER.

use std::error::Error;
use std::time::{Duration, Instant};

use iceoryx2::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const STOP: u64 = u64::MAX;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (folder, run) = match &args[..] {
        [folder, echo] if echo == "echo" => (folder, None),
        [folder, seconds, burst] => (folder, Some((seconds.parse()?, burst.parse::<u32>()?))),
        _ => return Err("usage: iceoryx2-ping FOLDER (echo | SECONDS BURST)".into()),
    };
    set_log_level(LogLevel::Error);
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(folder.as_bytes())?);
    let node = NodeBuilder::new()
        .config(&config)
        .create::<ipc::Service>()?;
    // The smallest service that can carry the exchange is also the fastest.
    let service = |name: &str| -> Result<_> {
        let builder = node
            .service_builder(&name.try_into()?)
            .publish_subscribe::<u64>();
        let builder = builder.max_publishers(1).max_subscribers(1).history_size(0);
        Ok(builder
            .subscriber_max_buffer_size(1)
            .enable_safe_overflow(true)
            .open_or_create()?)
    };
    let (outward, inward) = if run.is_some() {
        ("ping", "pong")
    } else {
        ("pong", "ping")
    };
    let (outward, inward) = (service(outward)?, service(inward)?);
    let subscriber = inward.subscriber_builder().create()?;
    let publisher = outward.publisher_builder().create()?;
    let receive = || -> Result<u64> {
        loop {
            if let Some(sample) = subscriber.receive()? {
                return Ok(*sample);
            }
        }
    };

    let Some((seconds, burst)) = run else {
        println!("ready");
        loop {
            match receive()? {
                STOP => return Ok(()),
                number => publisher.send_copy(number)?,
            };
        }
    };
    let mut number = 0;
    let mut measure = |time: Duration| -> Result<Vec<u128>> {
        let (mut samples, deadline) = (Vec::new(), Instant::now() + time);
        loop {
            let start = Instant::now();
            for _ in 0..burst {
                number += 1;
                publisher.send_copy(number)?;
                if receive()? != number {
                    return Err("an echo was out of order".into());
                }
            }
            let end = Instant::now();
            samples.push(((end - start) / burst).as_nanos());
            if end >= deadline {
                return Ok(samples);
            }
        }
    };
    measure(Duration::from_secs_f64(seconds) / 10)?;
    let mut samples = measure(Duration::from_secs_f64(seconds))?;
    publisher.send_copy(STOP)?;
    samples.sort_unstable();
    let [p50, p99, p999, max] =
        [500, 990, 999, 1000].map(|rank| samples[(samples.len() * rank).div_ceil(1000) - 1]);
    println!(r#"{{"p50_ns":{p50},"p99_ns":{p99},"p999_ns":{p999},"max_ns":{max}}}"#);
    // A sample that its subscriber has not taken yet may vanish with the publisher.
    std::thread::sleep(Duration::from_millis(50));
    Ok(())
}
