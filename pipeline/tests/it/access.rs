//! Queues and stages are their user's, unless they have a token.

use std::io::Write;

use rustix::process::{Uid, geteuid};
use sparsewire_pipeline::{ErrorKind, Queue, Stage, StageClient};

use crate::support::{PATIENCE, assert_fails, config, pop, push};

/// Runs `work`, and the threads that it starts, as `nobody`, or says that it cannot.
fn as_nobody(work: impl FnOnce() + Send) {
    let attempt = || {
        if geteuid().is_root() && rustix::thread::set_thread_uid(Uid::from_raw(65_534)).is_ok() {
            return work();
        }
        // Not `eprintln`, whose output is hidden when a test passes.
        let message = "SKIPPED another user's queue and stage: it needs root, with others mapped";
        _ = writeln!(std::io::stderr(), "{message}");
    };
    std::thread::scope(|scope| scope.spawn(attempt).join().unwrap());
}

#[test]
#[ignore = "needs root"]
fn needs_root_another_user_reaches_a_queue_or_a_stage_only_with_a_token() {
    for (transport, token) in [("shm", ""), ("tcp", ""), ("shm", "a"), ("tcp", "a")] {
        let config = config(transport).token(token);
        let queue = Queue::builder(2).listen("127.0.0.1:0", &config);
        let queue = queue.build().unwrap();
        push(&queue, [7]);
        let stage = Stage::builder().listen("127.0.0.1:0", &config).unwrap();
        stage.ready().unwrap();
        as_nobody(|| {
            let consumer = Queue::connect(queue.address().unwrap(), &config);
            let caller = StageClient::connect(stage.address(), &config, PATIENCE);
            if token.is_empty() {
                assert_fails(consumer, ErrorKind::Refused, "another user");
                assert_fails(caller, ErrorKind::Refused, "another user");
            } else {
                assert_eq!(pop(&consumer.unwrap()), Some(7));
                caller.unwrap().stop().unwrap();
            }
        });
    }
}
