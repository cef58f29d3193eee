//! The blocking queue's rules, which are the same from any thread or process.

use std::cell::Cell;
use std::thread;
use std::time::Duration;

use sparsewire_pipeline::{DType, ErrorKind::*, FOREVER, Queue, Tensor, Tensors, interruptible};

use crate::support::*;

locally_and_on_every_transport!(
    every_type_and_size_arrives_as_it_was_sent,
    push_waits_while_full_and_pop_while_empty,
    close_refuses_pushes_and_lets_pops_drain,
    reopen_discards_and_starts_an_epoch,
    kill_wakes_everyone_for_good,
    replay_returns_the_first_item_for_ever,
    racing_time_outs_and_interruptions_lose_and_duplicate_nothing,
    a_pop_interrupted_as_it_is_served_leaves_the_item,
);

fn every_type_and_size_arrives_as_it_was_sent(transport: &str) {
    let host = host(Queue::builder(2), transport);
    let queue = join(&host, transport);
    for rows in [0, 1, 1000, scaled(transport, 200_000) as usize] {
        let tensors = ["f32", "f64", "f16", "bf16", "i32", "i64", "u8", "bool"].map(|name| {
            let dtype: DType = name.parse().unwrap();
            let modulus = if dtype == DType::Bool { 2 } else { 251 };
            let data: Vec<_> = (0..rows * dtype.size_bytes())
                .map(|at| (at % modulus) as u8)
                .collect();
            let tensor = Tensor::new(name, dtype, &[rows, 1], data.into()).unwrap();
            tensor
                .with_offsets(vec![vec![0, 2], vec![0, 0, rows as i64]])
                .unwrap()
        });
        for sent in [Tensors::new(tensors).unwrap(), Tensors::default()] {
            queue.push_copy(&sent, PATIENCE).unwrap();
            assert_eq!(queue.pop(PATIENCE).unwrap(), Some(sent));
        }
    }
}

fn push_waits_while_full_and_pop_while_empty(transport: &str) {
    let host = host(Queue::builder(2), transport);
    let queue = join(&host, transport);
    assert_fails(queue.pop(BRIEF), TimedOut, "waiting for a producer");
    assert_fails(queue.pop(Duration::ZERO), TimedOut, host.address().unwrap());
    push(&queue, [0, 1]);
    assert_fails(
        queue.push(&item(9), BRIEF),
        TimedOut,
        "waiting for a consumer",
    );
    let status = queue.status().unwrap();
    assert_eq!(
        (status.size, status.capacity, status.is_closed),
        (2, 2, false)
    );

    // The same handle, so a thread that waits must not hold up another.
    let theirs = queue.clone();
    let pusher = blocked(move || push(&theirs, [2]));
    assert_eq!([pop(&queue), pop(&queue), pop(&queue)], [0, 1, 2].map(Some));
    pusher.join().unwrap();
    let popper = blocked(move || pop(&queue));
    push(&host, [3]);
    assert_eq!(popper.join().unwrap(), Some(3));
}

fn close_refuses_pushes_and_lets_pops_drain(transport: &str) {
    let host = host(Queue::builder(2), transport);
    let (queue, theirs) = (join(&host, transport), join(&host, transport));
    push(&queue, [0, 1]);
    let pusher = blocked(move || theirs.push(&item(2), FOREVER));
    queue.close().unwrap();
    assert_fails(pusher.join().unwrap(), Closed, "closed");
    assert_fails(host.push(&item(3), PATIENCE), Closed, "closed");
    assert!(host.status().unwrap().is_closed);
    assert_eq!(drain(&queue), [0, 1]);
    assert_eq!(pop(&host), None);

    host.reopen().unwrap();
    let popper = blocked(move || queue.pop(FOREVER));
    host.close().unwrap();
    assert_eq!(popper.join().unwrap().unwrap(), None);
}

fn reopen_discards_and_starts_an_epoch(transport: &str) {
    let host = host(Queue::builder(1), transport);
    let (queue, theirs) = (join(&host, transport), join(&host, transport));
    push(&queue, [0]);
    let stale = blocked(move || theirs.push(&item(1), FOREVER));
    // By the end of a round trip, the host has taken up the push that was sent before it.
    queue.status().unwrap();
    queue.reopen().unwrap();
    assert_fails(stale.join().unwrap(), Closed, "its ");
    queue.close().unwrap();
    queue.reopen().unwrap();
    let status = host.status().unwrap();
    assert_eq!((status.size, status.epoch, status.is_closed), (0, 2, false));
    push(&queue, [2]);
    assert_eq!(pop(&host), Some(2));
}

fn kill_wakes_everyone_for_good(transport: &str) {
    let [full, empty] = [(); 2].map(|()| host(Queue::builder(1), transport));
    let (producer, consumer) = (join(&full, transport), join(&empty, transport));
    push(&full, [0]);
    let pusher = blocked(move || producer.push(&item(1), FOREVER));
    let popper = blocked(move || consumer.pop(FOREVER));
    let queue = join(&full, transport);
    queue.kill().unwrap();
    empty.kill().unwrap();
    assert_fails(pusher.join().unwrap(), Killed, "killed");
    assert_fails(popper.join().unwrap(), Killed, "killed");
    assert_fails(queue.pop(FOREVER), Killed, "killed");
    assert_fails(queue.reopen(), Killed, "killed");
    assert!(queue.status().unwrap().is_killed);
}

fn replay_returns_the_first_item_for_ever(transport: &str) {
    let host = host(Queue::builder(2).replay(true), transport);
    let queue = join(&host, transport);
    push(&queue, [7, 8]);
    queue.close().unwrap();
    for _ in 0..5 {
        let item = queue.pop(PATIENCE).unwrap().unwrap();
        assert_eq!(number(&item), 7);
        item.into_iter()
            .for_each(|mut tensor| tensor.data_mut().unwrap().fill(0));
    }
}

/// Repeats a call with tiny time-outs, interrupting it whenever it asks, until it gets through.
fn persist<T>(
    rng: &mut fastrand::Rng,
    mut call: impl FnMut(Duration) -> sparsewire_pipeline::Result<T>,
) -> T {
    let start = std::time::Instant::now();
    loop {
        assert!(start.elapsed() < PATIENCE);
        let timeout = Duration::from_micros(rng.choice([0, 20, 300, 3000]).unwrap());
        match call(timeout) {
            Err(error) if matches!(error.kind(), TimedOut | Interrupted) => {}
            result => return result.unwrap(),
        }
    }
}

fn racing_time_outs_and_interruptions_lose_and_duplicate_nothing(transport: &str) {
    let host = host(Queue::builder(2), transport);
    let count = scaled(transport, 300);
    let popped: Vec<Vec<i64>> = thread::scope(|scope| {
        let handles = || {
            [host.clone(), join(&host, transport), join(&host, transport)]
                .into_iter()
                .zip(0..)
        };
        let consumers: Vec<_> = handles()
            .map(|(queue, seed)| {
                scope.spawn(move || {
                    let rng = &mut fastrand::Rng::with_seed(seed as u64);
                    let pop = |timeout| interruptible(|| true, || queue.pop(timeout));
                    std::iter::from_fn(|| persist(rng, pop).as_ref().map(number)).collect()
                })
            })
            .collect();
        let producers: Vec<_> = handles()
            .map(|(queue, index): (_, i64)| {
                scope.spawn(move || {
                    let rng = &mut fastrand::Rng::with_seed(9 + index as u64);
                    for number in index * count..(index + 1) * count {
                        let item = large_item(number, if number % 16 == 0 { 50_000 } else { 1 });
                        persist(rng, |timeout| queue.push(&item, timeout));
                    }
                })
            })
            .collect();
        let results: Vec<_> = producers
            .into_iter()
            .map(|producer| producer.join())
            .collect();
        host.close().unwrap();
        assert!(results.iter().all(Result::is_ok));
        consumers
            .into_iter()
            .map(|consumer| consumer.join().unwrap())
            .collect()
    });
    let mut all = popped.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..3 * count));
}

fn a_pop_interrupted_as_it_is_served_leaves_the_item(transport: &str) {
    thread_local! {
        static HOST: Cell<Option<Queue>> = const { Cell::new(None) };
    }
    let host = host(Queue::builder(2), transport);
    let queue = join(&host, transport);
    HOST.set(Some(host.clone()));
    let serve_and_interrupt = || {
        let host = HOST.take().unwrap();
        push(&host, [0, 1]);
        host.close().unwrap();
        true
    };
    assert_fails(
        interruptible(serve_and_interrupt, || queue.pop(FOREVER)),
        Interrupted,
        "interrupted",
    );
    assert_eq!(drain(&queue), [0, 1]);
}

#[test]
fn a_queue_needs_no_address_but_needs_a_capacity() {
    let queue = Queue::builder(1).build().unwrap();
    let sent = item(1);
    queue.push(&sent, FOREVER).unwrap();
    assert_eq!(
        queue.pop(FOREVER).unwrap().unwrap()[0].data().as_ptr(),
        sent[0].data().as_ptr()
    );
    assert_eq!(queue.address(), None);
    assert_fails(Queue::builder(0).build(), Invalid, "at least 1");
}

#[test]
fn an_item_too_large_for_one_client_is_left_for_another() {
    let host = host(Queue::builder(1), "shm");
    let small = Queue::connect(
        host.address().unwrap(),
        &config("shm").max_message_bytes(4096),
    )
    .unwrap();
    let large = large_item(5, 1000);
    assert_fails(small.push(&large, PATIENCE), TooLarge, "max_message_bytes");
    host.push(&large, PATIENCE).unwrap();
    assert_fails(small.pop(PATIENCE), TooLarge, "max_message_bytes");
    assert_eq!(pop(&host), Some(5));
}
