//! Other users and other hosts, made of threads with credentials and networks of their own.
#![allow(unsafe_code)]

use std::io::Write;
use std::process::Command;

use rustix::process::Uid;

use crate::process::alone_behind;

pub const NOBODY: u32 = 65_534;
/// This host's address, and the far one's. They exist only inside the test's namespaces.
pub const NEAR: &str = "192.0.2.1";
pub const FAR: &str = "192.0.2.2";

fn on_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let outcome = std::thread::scope(|scope| scope.spawn(work).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `work`, and the threads that it starts, as another user.
pub fn as_user<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    on_thread(|| {
        rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
        work()
    })
}

/// Whether [`as_user`] works here. If not, it says that the test is skipped.
pub fn has_other_users() -> bool {
    let is_possible = on_thread(|| rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).is_ok());
    if !is_possible {
        let test = std::thread::current().name().unwrap().to_owned();
        // Not `eprintln`, whose output is hidden when a test passes.
        _ = writeln!(
            std::io::stderr(),
            "SKIPPED {test}: it needs root, with other users mapped"
        );
    }
    is_possible
}

/// Runs `body` in a process whose network is its own, and reaches nothing.
pub fn in_own_network(body: impl FnOnce()) {
    let wrapper: &[&str] = match rustix::process::geteuid().is_root() {
        true => &["unshare", "--net"],
        false => &["unshare", "--map-root-user", "--net"],
    };
    alone_behind(wrapper, || {
        ip("link set lo up");
        body();
    });
}

pub fn ip(arguments: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    let mut command = Command::new("ip");
    command.env("PATH", path).args(arguments.split(' '));
    assert!(command.status().unwrap().success(), "ip {arguments}");
}

/// Inside [`in_own_network`], makes a second host and runs `work` on it. It lasts for as long as
/// the sockets that `work` makes.
pub fn on_far_host<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let attach = |device: &str, own: &str, other: &str, other_mac: &str| {
        ip(&format!("address add {own}/24 dev {device}"));
        ip(&format!("link set {device} up"));
        ip(&format!(
            "neighbour replace {other} lladdr {other_mac} dev {device}"
        ));
    };
    let (near_mac, far_mac) = ("02:00:00:00:00:01", "02:00:00:00:00:02");
    let made = on_thread(|| {
        // SAFETY: it changes only this thread's network namespace.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        ip(&format!(
            "link add far address {far_mac} type veth peer name near address {near_mac} netns {}",
            std::process::id()
        ));
        attach("far", FAR, NEAR, near_mac);
        work()
    });
    attach("near", NEAR, FAR, far_mac);
    made
}

/// From now on each host drops the other's packets, and neither is told.
pub fn cut_off_far_host() {
    ip("link set near address 02:00:00:00:00:03");
    ip(&format!(
        "neighbour replace {FAR} lladdr 02:00:00:00:00:04 dev near"
    ));
}
