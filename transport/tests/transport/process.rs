//! Running part of a test in a process of its own.
#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

const ALONE: &str = "SPARSEWIRE_TEST_ALONE";

/// Runs `body` in a fresh copy of this executable, where `test`, the caller, is the only test. There
/// it can fork, count descriptors and filter system calls without meeting other tests' threads.
pub fn alone(test: &str, body: impl FnOnce()) {
    run_again(&[], test, body);
}

/// The same for the current test, behind a `wrapper` such as `unshare`.
pub fn alone_behind(wrapper: &[&str], body: impl FnOnce()) {
    run_again(wrapper, std::thread::current().name().unwrap(), body);
}

fn run_again(wrapper: &[&str], test: &str, body: impl FnOnce()) {
    if std::env::var_os(ALONE).is_some() {
        return body();
    }
    let mut command = Command::new("env");
    let output = command
        .args(wrapper)
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", test, "--include-ignored", "--nocapture"])
        .env(ALONE, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{}: {text}",
        output.status
    );
}

/// A forked child, which is killed on drop.
pub struct Child(libc::pid_t);

pub fn fork(body: impl FnOnce()) -> Child {
    // SAFETY: the child runs only `body`, and leaves without running the parent's exit handlers.
    unsafe {
        let pid = libc::fork();
        assert!(pid >= 0);
        if pid == 0 {
            libc::alarm(60);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            libc::_exit(i32::from(outcome.is_err()));
        }
        Child(pid)
    }
}

impl Child {
    pub fn wait(self) -> ExitStatus {
        let mut status = 0;
        // SAFETY: it writes one `int`.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        std::mem::forget(self);
        ExitStatus::from_raw(status)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the child has not been waited for, so the number is still its own.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, std::ptr::null_mut(), 0);
        }
    }
}

/// One instruction of a seccomp filter.
pub fn bpf(code: u32, k: u32, jt: u8, jf: u8) -> libc::sock_filter {
    libc::sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    }
}

pub const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
pub const IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ;
pub const RETURN: u32 = libc::BPF_RET;

/// Filters the system calls of this thread, and of those it starts.
pub fn seccomp(filter: &mut [libc::sock_filter]) {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: the kernel copies the program during the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program),
            0
        );
    }
}

pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The address ranges at which rings are mapped.
pub fn ring_mappings() -> Vec<std::ops::Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let mut ends = line
            .split(['-', ' '])
            .map(|hex| usize::from_str_radix(hex, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    maps.lines()
        .filter(|line| line.contains("sparsewire-ring"))
        .map(range)
        .collect()
}
