//! What a job costs as it grows.

use sparsewire_sim::scale::{PHASES, run};

#[test]
fn messages_and_server_work_grow_linearly_with_workers() {
    let (few, many) = (run(32, 4, 10), run(512, 4, 10));
    for ((phase, few), many) in PHASES.iter().zip(few).zip(many) {
        // Sixteen times the workers, and a quarter to spare.
        let is_linear = many.messages <= few.messages * 20
            && many.requests_tried <= few.requests_tried * 20
            && many.workers_visited <= few.workers_visited * 20;
        assert!(
            is_linear && few.messages > 0,
            "{phase}: {few:?}, then {many:?}"
        );
    }
}
