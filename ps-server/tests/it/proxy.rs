//! A TCP proxy on loopback that can cut its connections, refuse new ones, or go silent.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Default)]
pub struct Switches {
    /// New connections are closed at once.
    pub refusing: AtomicBool,
    /// Bytes are held back.
    pub silent: AtomicBool,
    /// Counts the times that every connection was dropped without a word.
    pub drops: AtomicUsize,
    /// Unless it is 0, a connection goes silent once it has carried this many bytes one way.
    pub allowance: AtomicUsize,
    stopped: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
}

pub struct Proxy {
    pub address: String,
    pub switches: Arc<Switches>,
}

impl Proxy {
    pub fn start(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            switches: Arc::default(),
        };
        let (target, switches) = (target.to_owned(), proxy.switches.clone());
        std::thread::spawn(move || {
            for near in listener
                .incoming()
                .flatten()
                .take_while(|_| !switches.stopped.load(SeqCst))
            {
                let mut sockets = switches.sockets.lock().unwrap();
                let Some(Ok(far)) =
                    (!switches.refusing.load(SeqCst)).then(|| TcpStream::connect(&target))
                else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, switches) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        switches.clone(),
                    );
                    std::thread::spawn(move || forward(from, to, &switches));
                }
                sockets.extend([near, far]);
            }
        });
        proxy
    }

    /// Breaks every connection, with whatever it was carrying. Returns whether there was one.
    pub fn cut(&self) -> bool {
        let sockets = std::mem::take(&mut *self.switches.sockets.lock().unwrap());
        sockets
            .iter()
            .for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        !sockets.is_empty()
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, switches: &Switches) {
    _ = to.set_nodelay(true);
    let (mut buffer, drops) = ([0; 16 << 10], switches.drops.load(SeqCst));
    let is_dropped = || switches.drops.load(SeqCst) != drops;
    let mut carried = 0;
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        carried += len;
        let is_spent = || (1..carried).contains(&switches.allowance.load(SeqCst));
        while (is_spent() || switches.silent.load(SeqCst)) && !switches.stopped.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(5));
        }
        if !is_dropped() && to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    if !is_dropped() {
        _ = to.shutdown(Shutdown::Both);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.switches.stopped.store(true, SeqCst);
        self.cut();
        // Wakes the accepting thread.
        _ = TcpStream::connect(&self.address);
    }
}
