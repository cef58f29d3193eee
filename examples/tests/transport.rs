//! The examples that use the transport alone.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use sparsewire_examples::seqpacket::Seqpacket;
use sparsewire_transport::conformance::Suite;
use sparsewire_transport::{Config, connect};

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn the_echo_pair_echoes_over_shared_memory_and_tcp() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_echo-server"));
    let command = command
        .arg("127.0.0.1:0")
        .env_clear()
        .stdout(Stdio::piped());
    let mut server = Server(command.spawn().unwrap());
    let line = BufReader::new(server.0.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let addr = line.strip_prefix("listening on ").unwrap();

    for transport in ["shm", "tcp"] {
        let mut client = Command::new(env!("CARGO_BIN_EXE_echo-client"));
        let client = client.args([addr, "hello", "world"]).env_clear();
        let output = client
            .env("SPARSEWIRE_TRANSPORT", transport)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(
            output.stdout,
            format!("connected over {transport}\nhello\nworld\n").as_bytes()
        );

        // Enough to make the server pause and resume the channel.
        let mut channel = connect(addr, &Config::default().transports(transport).unwrap()).unwrap();
        (0..4).for_each(|byte| channel.send(&vec![byte; 8 << 20]).unwrap());
        (0..4).for_each(|byte| assert!(*channel.recv().unwrap() == vec![byte; 8 << 20]));
    }
}

#[test]
fn a_backend_from_outside_the_crate_conforms() {
    let suite = Suite::new(Config::default().register(Seqpacket)).max_bytes(32 << 20);
    let report = suite
        .peer_process(["--exact", "a_backend_from_outside_the_crate_conforms"])
        .run();
    assert_eq!(report.passed.len(), Suite::cases().count());
}
