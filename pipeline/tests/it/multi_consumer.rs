//! The queue that deals to several consumers.

use std::sync::mpsc;

use sparsewire_pipeline::{ErrorKind::*, FOREVER, Queue};

use crate::support::*;

locally_and_on_every_transport!(
    items_are_dealt_in_strict_rotation,
    the_count_is_set_once_and_can_be_awaited,
    reset_runs_callbacks_then_empties_and_restarts_the_rotation,
    a_failed_or_late_callback_leaves_the_queue_as_it_was,
);

fn dealt(capacity: usize, transport: &str) -> Queue {
    host(Queue::builder(capacity).multi_consumer(true), transport)
}

fn items_are_dealt_in_strict_rotation(transport: &str) {
    let host = dealt(4, transport);
    let queue = join(&host, transport);
    queue.set_consumers(3).unwrap();
    assert_eq!(queue.consumer(2).status().unwrap().capacity, 2);
    push(&queue, 0..6);
    // Room elsewhere is of no use: it is consumer 0's turn.
    assert_eq!(pop(&queue.consumer(1)), Some(1));
    assert_fails(
        queue.push(&item(9), BRIEF),
        TimedOut,
        "consumer 0 to make room",
    );
    assert_eq!(pop(&queue.consumer(0)), Some(0));
    push(&queue, 6..8);
    queue.close().unwrap();
    assert_eq!(
        [0, 1, 2].map(|index| drain(&queue.consumer(index))),
        [[3, 6], [4, 7], [2, 5]]
    );
    assert_fails(queue.pop(PATIENCE), Invalid, "consumer(index)");
    assert_fails(queue.consumer(3).pop(PATIENCE), Invalid, "no consumer 3");
}

fn the_count_is_set_once_and_can_be_awaited(transport: &str) {
    let host = dealt(4, transport);
    let [queue, waiter, producer] = [(); 3].map(|()| join(&host, transport));
    assert_fails(
        queue.wait_for_consumers(BRIEF),
        TimedOut,
        "count of consumers",
    );
    assert_fails(queue.set_consumers(0), Invalid, "not 0");
    assert_fails(queue.set_consumers(usize::MAX), Invalid, "1 to 4096");
    assert_eq!(queue.status().unwrap().consumers, None);
    let waiter = blocked(move || waiter.wait_for_consumers(FOREVER));
    let producer = blocked(move || push(&producer, [5]));
    queue.set_consumers(2).unwrap();
    assert_eq!(waiter.join().unwrap().unwrap(), 2);
    producer.join().unwrap();
    assert_eq!(pop(&queue.consumer(0)), Some(5));
    host.set_consumers(2).unwrap();
    assert_fails(host.set_consumers(3), Invalid, "already set to 2");
}

fn reset_runs_callbacks_then_empties_and_restarts_the_rotation(transport: &str) {
    let host = dealt(8, transport);
    host.set_consumers(2).unwrap();
    let consumers = [0, 1].map(|index| join(&host, transport).consumer(index));
    let (sender, sizes) = mpsc::channel();
    for (index, consumer) in consumers.iter().enumerate() {
        let (sender, own) = (sender.clone(), consumer.clone());
        consumer
            .on_reset(move || Ok(sender.send((index, own.status()?.size))?))
            .unwrap();
    }
    for _ in 0..2 {
        push(&host, 0..3);
        join(&host, transport).reset(PATIENCE).unwrap();
        let mut seen: Vec<_> = sizes.try_iter().collect();
        seen.sort_unstable();
        assert_eq!(seen, [(0, 2), (1, 1)]);
        assert_eq!(host.status().unwrap().size, 0);
    }
    push(&host, [7]);
    assert_eq!(pop(&consumers[0]), Some(7));
    host.disconnect();
}

fn a_failed_or_late_callback_leaves_the_queue_as_it_was(transport: &str) {
    let host = dealt(2, transport);
    host.set_consumers(1).unwrap();
    let consumer = join(&host, transport).consumer(0);
    let (orders, next_order) = mpsc::channel();
    let callback = move || match next_order.recv()? {
        "fail" => Err("no thanks".into()),
        "panic" => panic!("oh dear"),
        _ => Ok(()),
    };
    consumer.on_reset(callback).unwrap();
    push(&host, [0]);
    orders.send("fail").unwrap();
    assert_fails(
        host.reset(PATIENCE),
        Callback,
        "consumer 0 failed: no thanks",
    );
    orders.send("panic").unwrap();
    assert_fails(host.reset(PATIENCE), Callback, "panicked: oh dear");
    assert_fails(
        host.reset(BRIEF),
        TimedOut,
        "the reset callback of consumer 0",
    );
    assert_eq!(host.status().unwrap().size, 1);
    (0..2).for_each(|_| orders.send("pass").unwrap());
    host.reset(PATIENCE).unwrap();
    assert_eq!(host.status().unwrap().size, 0);
}
