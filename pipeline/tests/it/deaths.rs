//! Queues whose processes finish, die or freeze.

use sparsewire_pipeline::{ErrorKind::*, FOREVER, Queue};

use crate::support::*;

on_every_transport!(
    processes_that_finish_are_not_taken_for_dead,
    a_producer_killed_in_mid_push_leaves_no_partial_item_and_is_reported,
    a_dead_consumers_item_goes_to_another,
    a_push_does_not_wait_for_a_dead_consumer,
    the_hosts_death_acts_as_a_kill,
    a_host_that_leaves_after_the_last_item_is_the_end,
    a_frozen_host_costs_a_time_out_but_no_item,
);

/// In a child whose role is an address, the queue there.
fn parents_queue(transport: &str) -> Option<Queue> {
    child_role().map(|address| Queue::connect(&address, &config(transport)).unwrap())
}

/// In the parent: starts a child that hosts a queue, and connects to that.
fn childs_queue(transport: &str) -> (Process, Queue) {
    let mut child = Process::spawn("host");
    let queue = Queue::connect(&child.expect_line("listening on "), &config(transport)).unwrap();
    (child, queue)
}

fn announced(capacity: usize, transport: &str) -> Queue {
    let host = host(Queue::builder(capacity), transport);
    println!("listening on {}", host.address().unwrap());
    host
}

fn processes_that_finish_are_not_taken_for_dead(transport: &str) {
    let count = scaled(transport, 1000);
    if let Some(queue) = parents_queue(transport) {
        return push(&queue, 0..count);
    }
    let host = host(Queue::builder(4), transport);
    let children = [(); 2].map(|()| Process::spawn(host.address().unwrap()));
    // Each producer's items come in order, so every number is the next of one of them.
    let mut next = [0, 0];
    for _ in 0..2 * count {
        let number = pop(&host).unwrap();
        *next.iter_mut().find(|next| **next == number).unwrap() += 1;
    }
    children.into_iter().for_each(Process::expect_success);
    assert_fails(host.pop(10 * BRIEF), TimedOut, "a producer");
}

fn a_producer_killed_in_mid_push_leaves_no_partial_item_and_is_reported(transport: &str) {
    if child_role().as_deref() == Some("host") {
        let _host = announced(4, transport);
        return await_death();
    }
    if let Some(queue) = parents_queue(transport) {
        push(&queue, [0, 1]);
        println!("pushed");
        std::io::stdin().lines().next();
        let _pusher = blocked(move || queue.push(&large_item(2, 4 << 20), FOREVER));
        return await_death();
    }
    let (host, queue) = childs_queue(transport);
    let other = join(&queue, transport);
    let mut producer = Process::spawn(queue.address().unwrap());
    producer.expect_line("pushed");
    // The next item is far larger than the ring, so its push stops part of the way.
    host.freeze();
    producer.close_input();
    producer.expect_line("ready to die");
    let death = format!("a producer, process {}", producer.id());
    drop(producer);
    host.thaw();
    assert_eq!([pop(&queue), pop(&other)], [Some(0), Some(1)]);
    assert_fails(queue.pop(FOREVER), PeerDied, &death);
    push(&queue, [3]);
    assert_fails(other.pop(FOREVER), PeerDied, &death);
    queue.close().unwrap();
    assert_eq!((drain(&other), drain(&queue)), (vec![3], vec![]));
}

fn a_dead_consumers_item_goes_to_another(transport: &str) {
    if let Some(queue) = parents_queue(transport) {
        let _popper = blocked(move || pop(&queue));
        return await_death();
    }
    let host = host(Queue::builder(4), transport);
    let mut child = Process::spawn(host.address().unwrap());
    child.expect_line("ready to die");
    child.freeze();
    eventually(|| {
        host.reopen().unwrap();
        push(&host, [0]);
        host.status().unwrap().size == 0
    });
    // The frozen consumer holds up no other.
    push(&host, [1]);
    host.close().unwrap();
    assert_eq!(pop(&host), Some(1));
    assert_fails(host.pop(BRIEF), TimedOut, "another consumer");
    drop(child);
    assert_eq!(drain(&host), [0]);
}

fn a_push_does_not_wait_for_a_dead_consumer(transport: &str) {
    if let Some(queue) = parents_queue(transport) {
        assert_eq!(pop(&queue), Some(0));
        return await_death();
    }
    let host = host(Queue::builder(1), transport);
    push(&host, [0]);
    let mut child = Process::spawn(host.address().unwrap());
    child.expect_line("ready to die");
    push(&host, [1]);
    let producer = join(&host, transport);
    let pusher = blocked(move || producer.push(&item(2), FOREVER));
    drop(child);
    assert_fails(pusher.join().unwrap(), PeerDied, "nobody is left to pop");
    assert_fails(
        host.wait_until_drained(FOREVER),
        PeerDied,
        "nobody is left to pop",
    );
    assert_eq!(pop(&host), Some(1));
    push(&host, [3]);
    assert_fails(host.push(&item(4), BRIEF), TimedOut, "a consumer");
}

fn the_hosts_death_acts_as_a_kill(transport: &str) {
    if child_role().is_some() {
        let _host = announced(1, transport);
        return await_death();
    }
    let (child, queue) = childs_queue(transport);
    let idle = Queue::connect(queue.address().unwrap(), &config(transport)).unwrap();
    let theirs = queue.clone();
    let popper = blocked(move || theirs.pop(FOREVER));
    drop(child);
    assert_fails(popper.join().unwrap(), Killed, "its host is gone");
    assert_fails(queue.push(&item(0), FOREVER), Killed, "its host is gone");
    assert!(idle.status().unwrap().is_killed);
}

fn a_host_that_leaves_after_the_last_item_is_the_end(transport: &str) {
    if child_role().is_some() {
        let host = announced(2, transport);
        push(&host, [0, 1]);
        host.close().unwrap();
        return host.wait_until_drained(PATIENCE).unwrap();
    }
    let (child, queue) = childs_queue(transport);
    assert_eq!([pop(&queue), pop(&queue)], [Some(0), Some(1)]);
    child.expect_success();
    assert_eq!([pop(&queue), pop(&queue)], [None, None]);

    let host = host(Queue::builder(2), transport);
    let queue = join(&host, transport);
    push(&host, [0]);
    host.close().unwrap();
    drop(host);
    assert_fails(queue.pop(FOREVER), Killed, "with 1 items in it");
}

fn a_frozen_host_costs_a_time_out_but_no_item(transport: &str) {
    if child_role().is_some() {
        let _host = announced(4, transport);
        return await_death();
    }
    let (child, queue) = childs_queue(transport);
    let producer = Queue::connect(queue.address().unwrap(), &config(transport)).unwrap();
    push(&queue, [0]);
    child.freeze();
    let pusher = std::thread::spawn(move || (producer.push(&item(1), BRIEF), producer));
    assert_fails(queue.pop(BRIEF), TimedOut, "its host to answer");
    let (pushed, producer) = pusher.join().unwrap();
    assert_fails(pushed, OutcomeUnknown, "may yet");
    child.thaw();
    push(&producer, [2]);
    queue.close().unwrap();
    assert_eq!(drain(&queue), [0, 1, 2]);
}
