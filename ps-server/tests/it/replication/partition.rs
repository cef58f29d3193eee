//! Servers in network namespaces of their own, one of which is cut off.

use std::io::Write;
use std::process::{Command, Stdio};

use super::counting::Counting;
use super::{Etcd, Replicated};
use crate::stage::{alone, spawn};

fn shell(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
}

fn add_in_namespace(cluster: &mut Replicated) {
    let number = cluster.servers.len();
    let (address, own) = (format!("10.9.0.1{number}:7070"), format!("own{number}"));
    let script = format!(
        "echo apart; read go; ip address add 10.9.0.1{number}/24 dev {own}; ip link set {own} up; ip link set lo up; exec \"$0\" \"$@\""
    );
    let (serve, mut command) = (cluster.command(&address), Command::new("unshare"));
    command
        .args(["--net", "sh", "-ec", &script])
        .arg(serve.get_program());
    let mut server = spawn(command.args(serve.get_args()).stdin(Stdio::piped()));
    server.expect_line("apart");
    shell(&format!(
        "ip link add port{number} type veth peer name {own} netns {}; ip link set port{number} master switch up",
        server.0.id()
    ));
    server.0.stdin.take().unwrap().write_all(b"\n").unwrap();
    server.expect_line("listening on ");
    cluster.servers.push(server);
    cluster.addresses.push(address);
}

#[test]
#[ignore = "needs etcd, and root or user namespaces"]
fn a_server_that_is_cut_off_in_its_namespace_is_replaced_and_comes_back() {
    let wrapper = [
        "SPARSEWIRE_TOKEN=secret",
        "SPARSEWIRE_SPIN=never",
        "unshare",
        "--map-root-user",
        "--net",
    ];
    alone(&wrapper, || {
        shell(
            "ip link set lo up; ip link add switch type bridge; ip address add 10.9.0.1/24 dev switch; ip link set switch up",
        );
        let etcd = Etcd::at("http://10.9.0.1:2379".into(), &[]);
        let mut cluster = Replicated::empty(etcd, "tcp", 3, &["--shards=6"]);
        (0..3).for_each(|_| add_in_namespace(&mut cluster));
        cluster.await_health(3);
        Counting::during(&cluster.config(), |counting| {
            for (server, other) in [(0, 1), (2, 0)] {
                // Its link stays up, so that its packets are lost without a word.
                shell(&format!("ip link set port{server} nomaster"));
                counting.await_progress();
                let is_up = |it: &&sparsewire::cluster::MemberStats| it.state == "up";
                cluster.await_status(other, |it| {
                    it.healthy && it.servers.iter().filter(is_up).count() == 2
                });
                shell(&format!("ip link set port{server} master switch"));
                cluster.await_health(3);
            }
        });
        cluster.assert_copies_equal(3);
    });
}
