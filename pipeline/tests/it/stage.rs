//! A stage and its clients.

use std::sync::{Mutex, mpsc};

use sparsewire_pipeline::{
    ErrorKind::*, FOREVER, Queue, Stage, StageBuilder, StageClient, Tensor, Tensors,
};

use crate::support::*;

on_every_transport!(
    a_call_returns_the_wanted_results,
    failures_reach_the_caller_and_the_stage_goes_on,
    a_slow_handler_holds_up_no_other_call,
    each_mini_batch_has_its_own_bounded_queue,
    the_number_of_queues_is_bounded_without_deadlock,
    it_ends_when_enough_distinct_clients_have_said_stop,
    stopping_it_wakes_everyone,
    a_client_that_dies_is_reported,
    a_stage_that_dies_is_reported,
    clients_wait_until_it_is_ready,
);

fn start(builder: StageBuilder, transport: &str) -> Stage {
    let stage = builder.listen("127.0.0.1:0", &config(transport)).unwrap();
    let count = |inputs: Tensors| {
        let len = Tensor::from_slice("len", &[], &[inputs.len() as i64])?;
        Ok(Tensors::new([inputs.get("n")?.clone(), len])?)
    };
    stage.register("count", count).unwrap();
    stage.ready().unwrap();
    stage
}

fn connect(address: &str, transport: &str) -> StageClient {
    let client = StageClient::connect(address, &config(transport), PATIENCE).unwrap();
    assert_eq!(client.transport(), transport);
    client
}

fn send(client: &StageClient, mini_batch: u64, micro_batch: u64) {
    client
        .send(
            "forward",
            mini_batch,
            micro_batch,
            &item(mini_batch as i64),
            PATIENCE,
        )
        .unwrap();
}

fn next(stage: &Stage, mini_batch: u64) -> Option<u64> {
    let batch = stage.pop(mini_batch, PATIENCE).unwrap()?;
    assert_eq!(
        (&*batch.name, number(&batch.tensors)),
        ("forward", mini_batch as i64)
    );
    Some(batch.micro_batch)
}

fn a_call_returns_the_wanted_results(transport: &str) {
    let stage = start(Stage::builder(), transport);
    let client = connect(stage.address(), transport);
    let inputs = large_item(3, 300_000);
    for wanted in [&["len", "n"][..], &["len"], &[]] {
        let results = client
            .send_and_recv("count", &inputs, wanted, PATIENCE)
            .unwrap();
        assert!(results.iter().map(Tensor::name).eq(wanted.iter().copied()));
    }
    let results = client.call("count", &inputs, PATIENCE).unwrap();
    assert_eq!(
        (&results[0], results[1].values::<i64>().unwrap()),
        (&inputs[0], &[1][..])
    );
}

fn failures_reach_the_caller_and_the_stage_goes_on(transport: &str) {
    let stage = start(Stage::builder().max_handlers(1), transport);
    stage
        .register("fail", |_| Err("out of cheese".into()))
        .unwrap();
    stage.register("panic", |_| panic!("oh dear")).unwrap();
    let client = connect(stage.address(), transport);
    let call = |name, wanted| client.send_and_recv(name, &item(1), &[wanted], PATIENCE);
    assert_fails(
        call("fail", "n"),
        Callback,
        "handler \"fail\" failed: out of cheese",
    );
    assert_fails(call("panic", "n"), Callback, "panicked: oh dear");
    assert_fails(
        call("other", "n"),
        NotFound,
        "no handler is named \"other\"",
    );
    assert_fails(
        call("count", "other"),
        NotFound,
        "no tensor is named \"other\"",
    );
    assert_eq!(call("count", "n").unwrap(), item(1));
}

fn a_slow_handler_holds_up_no_other_call(transport: &str) {
    let stage = start(Stage::builder(), transport);
    let ((release, released), (enter, entered)) = (mpsc::channel::<()>(), mpsc::channel());
    let released = Mutex::new(released);
    let slow = move |inputs| {
        enter.send(())?;
        let _ = released.lock().unwrap().recv();
        Ok(inputs)
    };
    stage.register("slow", slow).unwrap();
    let [client, patient] = [(); 2].map(|()| connect(stage.address(), transport));
    let caller = std::thread::spawn(move || patient.call("slow", &item(1), PATIENCE));
    entered.recv_timeout(PATIENCE).unwrap();
    assert_fails(client.call("slow", &item(2), BRIEF), TimedOut, "handler");
    assert_eq!(
        number(&client.call("count", &item(3), PATIENCE).unwrap()),
        3
    );

    drop(release);
    assert_eq!(caller.join().unwrap().unwrap(), item(1));
    // The late reply to the call that timed out is not taken for this one's.
    assert_eq!(client.call("slow", &item(4), PATIENCE).unwrap(), item(4));
}

fn each_mini_batch_has_its_own_bounded_queue(transport: &str) {
    let stage = start(Stage::builder().capacity(2), transport);
    let client = connect(stage.address(), transport);
    [u64::MAX, 0]
        .into_iter()
        .for_each(|micro_batch| send(&client, 5, micro_batch));
    assert_fails(
        client.send("forward", 5, 9, &item(5), BRIEF),
        TimedOut,
        "mini-batch 5",
    );
    send(&client, 6, 1);
    assert_eq!(
        [next(&stage, 6), next(&stage, 5), next(&stage, 5)],
        [1, u64::MAX, 0].map(Some)
    );
    assert_fails(stage.pop(5, BRIEF), TimedOut, "mini-batch 5");

    let count = scaled(transport, 1000) as u64;
    let sender = std::thread::spawn(move || {
        (0..count).for_each(|micro_batch| send(&client, 7, micro_batch))
    });
    assert!((0..count).all(|micro_batch| next(&stage, 7) == Some(micro_batch)));
    sender.join().unwrap();
}

fn the_number_of_queues_is_bounded_without_deadlock(transport: &str) {
    let stage = start(Stage::builder().max_mini_batches(2), transport);
    let client = connect(stage.address(), transport);
    [1, 2]
        .into_iter()
        .for_each(|mini_batch| send(&client, mini_batch, 0));
    assert_fails(
        client.send("forward", 3, 0, &item(3), BRIEF),
        TimedOut,
        "its 2 mini-batches",
    );
    let sender = blocked(move || send(&client, 0, 4));
    assert_eq!(next(&stage, 0), Some(4));
    sender.join().unwrap();
}

fn it_ends_when_enough_distinct_clients_have_said_stop(transport: &str) {
    let stage = start(Stage::builder().fan_in(2), transport);
    let [first, second, other] = [(); 3].map(|()| connect(stage.address(), transport));
    (0..2).for_each(|_| first.stop().unwrap());
    first.abort("too late to matter");
    assert_fails(stage.wait(BRIEF), TimedOut, "1 of 2");
    send(&second, 0, 8);
    second.stop().unwrap();
    stage.wait(PATIENCE).unwrap();
    assert_fails(
        other.call("count", &item(0), PATIENCE),
        Closed,
        "it has ended",
    );
    assert_eq!([next(&stage, 0), next(&stage, 0)], [Some(8), None]);
    drop(stage);
    other.stop().unwrap();
}

fn stopping_it_wakes_everyone(transport: &str) {
    let stage = std::sync::Arc::new(start(Stage::builder().fan_in(9).capacity(1), transport));
    let client = connect(stage.address(), transport);
    send(&client, 0, 0);
    let sender = blocked(move || client.send("forward", 0, 1, &item(0), FOREVER));
    let (popping, waiting) = (stage.clone(), stage.clone());
    let (popper, waiter) = (
        blocked(move || next(&popping, 1)),
        blocked(move || waiting.wait(FOREVER)),
    );
    stage.stop().unwrap();
    assert_fails(sender.join().unwrap(), Closed, "it has ended");
    assert_eq!(popper.join().unwrap(), None);
    waiter.join().unwrap().unwrap();
}

fn a_client_that_dies_is_reported(transport: &str) {
    if let Some(address) = child_role() {
        let client = connect(&address, transport);
        send(&client, 0, 0);
        return await_death();
    }
    let stage = start(Stage::builder(), transport);
    drop(connect(stage.address(), transport));
    let mut child = Process::spawn(stage.address());
    child.expect_line("ready to die");
    let death = format!("process {}", child.id());
    drop(child);
    assert_fails(stage.wait(FOREVER), PeerDied, &death);
    assert_eq!(next(&stage, 0), Some(0));
    assert_fails(stage.pop(0, FOREVER), PeerDied, &death);
    connect(stage.address(), transport).abort("bad batch");
    assert_fails(stage.wait(FOREVER), PeerDied, "failed: bad batch");
    connect(stage.address(), transport).stop().unwrap();
    stage.wait(PATIENCE).unwrap();
}

fn a_stage_that_dies_is_reported(transport: &str) {
    if child_role().is_some() {
        let stage = start(Stage::builder(), transport);
        stage.register("die", |_| std::process::exit(1)).unwrap();
        println!("listening on {}", stage.address());
        return await_death();
    }
    let mut child = Process::spawn("stage");
    let client = connect(&child.expect_line("listening on "), transport);
    assert_fails(client.call("die", &item(0), FOREVER), PeerDied, "it died");
}

fn clients_wait_until_it_is_ready(transport: &str) {
    let path = std::env::temp_dir().join(format!("stage-{}-{transport}", std::process::id()));
    let address = format!("unix:{}", path.display());
    assert_fails(
        StageClient::connect(&address, &config(transport), BRIEF),
        Unreachable,
        &address,
    );
    let (theirs, their_config) = (
        address.clone(),
        config(if transport == "rdma" {
            "shm"
        } else {
            transport
        }),
    );
    let early = blocked(move || StageClient::connect(&theirs, &their_config, PATIENCE)?.stop());
    let stage = Stage::builder().listen(&address, &config(LOCAL)).unwrap();
    assert!(!early.is_finished());
    stage.wait(PATIENCE).unwrap();
    early.join().unwrap().unwrap();

    let stage = Stage::builder()
        .listen("127.0.0.1:0", &config(transport))
        .unwrap();
    assert_fails(
        StageClient::connect(stage.address(), &config(transport), BRIEF),
        TimedOut,
        "it to be ready",
    );
    assert_fails(
        Queue::connect(stage.address(), &config(transport)),
        Refused,
        "a stage listens there",
    );
}
