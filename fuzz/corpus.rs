//! Gives a fuzzer valid inputs to start from.

use std::path::Path;

/// Writes `inputs` to the target's corpus, before the fuzzer reads it.
pub fn seed(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("corpus")
        .join(target);
    std::fs::create_dir_all(&corpus).expect("the corpus can be made");
    for (number, input) in inputs.into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), input).expect("it can be written");
    }
}
