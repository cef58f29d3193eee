//! A server and a reader in different processes. Each test runs itself again as the second one.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rustix::net::{self, RecvAncillaryMessage, SendAncillaryMessage};
use sparsewire_store::{Address, Pool, PoolView, ReadError, Reservation, Rows, Segment};

use crate::support::*;

const IS_CHILD: &str = "SPARSEWIRE_STORE_TEST_CHILD";

/// A socket between the two processes, over which the reader asks for segments.
struct Link(UnixStream);

/// Killed when it is dropped.
struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `test` again in a child. There, the result has no peer.
fn two_processes(test: &str) -> (Link, Option<Peer>) {
    let (socket, peer) = if std::env::var_os(IS_CHILD).is_some() {
        (
            std::io::stdin()
                .as_fd()
                .try_clone_to_owned()
                .unwrap()
                .into(),
            None,
        )
    } else {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", &format!("processes::{test}"), "--nocapture"])
            .env(IS_CHILD, "1");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        (ours, Some(Peer(command.spawn().unwrap())))
    };
    socket
        .set_read_timeout(Some(Duration::from_secs(120)))
        .unwrap();
    (Link(socket), peer)
}

/// Runs `body` in a process where no other test has descriptors, mappings or threads.
fn alone(test: &str, body: impl FnOnce()) {
    match two_processes(test) {
        (link, Some(_peer)) => assert_eq!(link.receive(), Some(1), "the child failed"),
        (link, None) => {
            body();
            link.send(&[1]);
        }
    }
}

impl Link {
    fn send(&self, words: &[u64]) {
        words
            .iter()
            .for_each(|word| (&self.0).write_all(&word.to_le_bytes()).unwrap());
    }

    fn receive(&self) -> Option<u64> {
        let mut bytes = [0; 8];
        (&self.0)
            .read_exact(&mut bytes)
            .ok()
            .map(|()| u64::from_le_bytes(bytes))
    }

    /// Answers one [`fetch`](Self::fetch). Returns false when the reader has gone.
    fn serve(&self, pool: &Pool, address: Address) -> bool {
        let Some(from) = self.receive() else {
            return false;
        };
        let segments = pool.share(from as usize, usize::MAX);
        self.send(&[address.offset, address.generation, segments.len() as u64]);
        for (segment, fd) in segments {
            self.send(&[segment.offset, segment.len]);
            let (mut space, fds) = ([MaybeUninit::uninit(); 64], [fd.as_fd()]);
            let mut rights = net::SendAncillaryBuffer::new(&mut space);
            assert!(rights.push(SendAncillaryMessage::ScmRights(&fds)));
            net::sendmsg(
                &self.0,
                &[IoSlice::new(&[0])],
                &mut rights,
                net::SendFlags::empty(),
            )
            .unwrap();
        }
        true
    }

    fn fetch(&self, view: &PoolView) -> Address {
        self.send(&[view.segments() as u64]);
        let next = || self.receive().unwrap();
        let address = Address {
            offset: next(),
            generation: next(),
        };
        for _ in 0..next() {
            let segment = Segment {
                offset: next(),
                len: next(),
            };
            let mut space = [MaybeUninit::uninit(); 64];
            let mut rights = net::RecvAncillaryBuffer::new(&mut space);
            let flags = net::RecvFlags::CMSG_CLOEXEC;
            net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut [0])],
                &mut rights,
                flags,
            )
            .unwrap();
            let Some(RecvAncillaryMessage::ScmRights(mut fds)) = rights.drain().next() else {
                panic!("a segment came without its descriptor");
            };
            view.add(view.segments(), segment, fds.next().unwrap())
                .unwrap();
        }
        address
    }
}

const DIM: usize = 32;
/// Keys below this are always there. The next as many come and go.
const STEADY: u64 = 512;
const FINISHED: u64 = u64::MAX;

/// Writes rows that hold their key and a round in turn.
fn stamp(rows: &Rows, keys: &[u64], round: u64, reservation: &mut Reservation) {
    rows.reserve(keys, reservation).unwrap();
    rows.update(keys, reservation, |i, row| {
        for pair in row.weights.chunks_mut(2) {
            pair.copy_from_slice(&[keys[i] as f32, round as f32]);
        }
    });
}

/// Reads until the server has finished. The mark is the end of the keys that growth has added.
fn read_and_check(link: &Link) {
    let (view, mut random) = (PoolView::new(), fastrand::Rng::with_seed(1));
    let (address, mut checked) = (link.fetch(&view), 0);
    let mut out = vec![0.0; 256 * DIM];
    while let Some(end) = Some(view.mark(address).unwrap()).filter(|&mark| mark != FINISHED) {
        let len = [1, 7, 256][random.usize(..3)];
        let ends = [2 * STEADY, end];
        let keys: Vec<u64> = (0..len).map(|i| random.u64(..ends[i % 2])).collect();
        let missing = |i: usize, row: &mut [f32]| {
            assert!(
                (STEADY..2 * STEADY).contains(&keys[i]),
                "a false miss of key {}",
                keys[i]
            );
            row.fill(keys[i] as f32);
        };
        match view.read(address, DIM, &keys, &mut out[..len * DIM], missing) {
            Ok(()) => {
                for (row, &key) in out.chunks(DIM).zip(&keys) {
                    let is_whole = row.chunks(2).all(|pair| pair == [key as f32, row[1]]);
                    assert!(is_whole, "key {key} read as {row:?}");
                }
                checked += 1;
                if checked % 100 == 0 {
                    link.fetch(&view);
                }
            }
            Err(ReadError::Unmapped) => drop(link.fetch(&view)),
            Err(error) => assert_eq!(error, ReadError::Busy),
        }
    }
}

#[test]
fn a_reader_sees_no_torn_row_wrong_row_or_false_miss_while_rows_come_and_go() {
    const ROUNDS: u64 = 150;
    const GROWTH: u64 = 2000;
    let (link, peer) =
        two_processes("a_reader_sees_no_torn_row_wrong_row_or_false_miss_while_rows_come_and_go");
    let Some(mut peer) = peer else {
        return read_and_check(&link);
    };

    let pool = pool();
    let (rows, mut reservation, is_done) = (
        sparse(&pool, DIM, 0),
        Reservation::default(),
        AtomicBool::new(false),
    );
    stamp(&rows, &range(0..2 * STEADY), 0, &mut reservation);
    rows.set_mark(2 * STEADY);
    let rounds = thread::scope(|scope| {
        scope.spawn(|| {
            let (mut reservation, mut round) = (Reservation::default(), 0);
            while !is_done.load(Relaxed) {
                round += 1;
                // Keys that are never used again make the table sweep, and reuse the removed rows.
                let passing = range((1 << 40) + round * 256..(1 << 40) + (round + 1) * 256);
                rows.remove(&range(STEADY..2 * STEADY));
                stamp(&rows, &passing, round, &mut reservation);
                rows.remove(&passing);
                stamp(&rows, &range(0..2 * STEADY), round, &mut reservation);
            }
        });
        // The reader's requests set the pace, so that it reads throughout the growth.
        let grow = |round: &u64| {
            let first = 2 * STEADY + round * GROWTH;
            stamp(&rows, &range(first..first + GROWTH), 0, &mut reservation);
            rows.set_mark(first + GROWTH);
        };
        let rounds = (0..ROUNDS).take_while(|_| link.serve(&pool, rows.address()));
        let rounds = rounds.inspect(grow).count();
        is_done.store(true, Relaxed);
        rounds
    });
    rows.set_mark(FINISHED);
    while link.serve(&pool, rows.address()) {}
    assert!(peer.0.wait().unwrap().success(), "the reader failed");
    assert_eq!(rounds as u64, ROUNDS);
    assert!(pool.share(0, usize::MAX).len() > 1);
}

fn kill_the_server(test: &str, holds_a_lock: bool) {
    let (link, peer) = two_processes(test);
    let Some(peer) = peer else {
        let pool = pool();
        let (rows, mut reservation) = (sparse(&pool, 2, 0), Reservation::default());
        fill(&rows, &[4]).unwrap();
        if holds_a_lock {
            rows.reserve(&[4], &mut reservation).unwrap();
            rows.update(&[4], &mut reservation, |_, _| {
                while link.serve(&pool, rows.address()) {}
            });
        }
        while link.serve(&pool, rows.address()) {}
        return;
    };
    let view = PoolView::new();
    let address = link.fetch(&view);
    let read = || {
        view.read(address, 2, &[4], &mut [0.0; 2], |_, _| {
            panic!("a false miss")
        })
    };
    assert_eq!(
        read(),
        if holds_a_lock {
            Err(ReadError::Busy)
        } else {
            Ok(())
        }
    );
    drop(peer);
    assert_eq!(read(), Err(ReadError::Dead));
    assert_eq!(view.mark(address), Err(ReadError::Dead));
}

#[test]
fn a_killed_server_is_dead() {
    kill_the_server("a_killed_server_is_dead", false);
}

#[test]
fn a_server_killed_with_a_row_locked_is_dead() {
    kill_the_server("a_server_killed_with_a_row_locked_is_dead", true);
}

/// How many of this process's descriptors and mappings are of a pool.
fn traces() -> (usize, usize) {
    let fds = std::fs::read_dir("/proc/self/fd").unwrap();
    let files = fds.filter_map(|fd| std::fs::read_link(fd.unwrap().path()).ok());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let name = "sparsewire-rows";
    (
        files
            .filter(|file| file.to_string_lossy().contains(name))
            .count(),
        maps.matches(name).count(),
    )
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_holds_nothing_and_harms_nothing() {
    alone("a_forked_child_holds_nothing_and_harms_nothing", || {
        let pool = pool();
        let (rows, view, mut reservation) =
            (sparse(&pool, 2, 0), view_of(&pool), Reservation::default());
        rows.reserve(&[3], &mut reservation).unwrap();
        assert!(matches!(traces(), (1.., 2)));
        // SAFETY: the other threads are idle, and the child leaves through `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_clean = traces() == (0, 0) && view.mark(rows.address()) == Err(ReadError::Dead);
            drop((reservation, rows, view, pool));
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(if is_clean { 42 } else { 1 }) };
        }
        let child = rustix::process::Pid::from_raw(child);
        let waited = rustix::process::waitpid(child, rustix::process::WaitOptions::empty());
        assert_eq!(waited.unwrap().unwrap().1.exit_status(), Some(42));
        rows.update(&[3], &mut reservation, |_, row| row.weights.fill(3.0));
        assert_eq!(read_mapped(&view, &rows, &[3]), Ok(vec![3.0]));
        drop((rows, view, pool));
        assert_eq!(traces(), (0, 0));
    });
}

#[test]
fn a_new_client_has_huge_mappings_wherever_the_server_has() {
    alone(
        "a_new_client_has_huge_mappings_wherever_the_server_has",
        || {
            let huge_mapped_bytes = || {
                let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
                let kib = rollup
                    .split_whitespace()
                    .skip_while(|&word| word != "ShmemPmdMapped:")
                    .nth(1);
                kib.map_or(0, |kib| kib.parse::<u64>().unwrap() << 10)
            };
            let pool = pool();
            let _rows = array(&pool, 1024, 0, 10_000);
            let huge_bytes = pool.huge_page_bytes();
            if huge_bytes < 36 * MIB {
                return eprintln!("skipped: the kernel gave only {huge_bytes} bytes of huge pages");
            }
            assert!(huge_mapped_bytes() >= huge_bytes);
            // The pool counts a frame just before clients can see it.
            let _view = view_of(&pool);
            assert!(huge_mapped_bytes() >= 2 * huge_bytes - 2 * MIB);
        },
    );
}

#[test]
fn a_limit_on_file_size_only_makes_segments_smaller() {
    alone("a_limit_on_file_size_only_makes_segments_smaller", || {
        let limit = rustix::process::Rlimit {
            current: Some(3 * MIB),
            maximum: Some(3 * MIB),
        };
        rustix::process::setrlimit(rustix::process::Resource::Fsize, limit).unwrap();
        let pool = pool();
        let (rows, keys) = (sparse(&pool, 256, 0), range(0..10_000));
        fill(&rows, &keys).unwrap();
        assert!(pool.share(0, usize::MAX).len() > 3);
        assert_eq!(
            read_mapped(&view_of(&pool), &rows, &keys),
            Ok(read(&rows, &keys))
        );
    });
}
