//! The dense stage: turns pooled rows into gradients, and answers calls for predictions.

use anyhow::Result;
use sparsewire_examples::ctr::model;
use sparsewire_pipeline::{Config, Stage, StageClient, Tensor, Tensors};

use crate::{Args, PATIENCE};

pub fn run(sparse: &str, args: &Args, config: &Config) -> Result<()> {
    let stage = Stage::builder()
        .capacity(args.micro_batches as usize)
        .listen("127.0.0.1:0", config)?;
    stage.register("predict", |inputs| {
        let logits: Vec<_> = model::logits(inputs.get("pooled")?.values()?).collect();
        Ok(Tensors::new([Tensor::from_slice(
            "logits",
            &[logits.len()],
            &logits,
        )?])?)
    })?;
    stage.ready()?;
    let sparse = StageClient::connect(sparse, config, config.get_timeout())?;
    let address = Tensor::from_slice(
        "address",
        &[stage.address().len()],
        stage.address().as_bytes(),
    )?;
    sparse.send("introduce", 0, 0, &Tensors::new([address])?, PATIENCE)?;

    for step in 0.. {
        for _ in 0..args.micro_batches {
            let Some(batch) = stage.pop(step, PATIENCE)? else {
                return Ok(sparse.stop()?);
            };
            let pooled = batch.tensors.get("pooled")?;
            let mut grads = pooled.values()?.to_vec();
            model::backward(&mut grads, batch.tensors.get("labels")?.values()?);
            let grads = Tensors::new([Tensor::from_slice("grads", pooled.shape(), &grads)?])?;
            sparse.send("backward", step, batch.micro_batch, &grads, PATIENCE)?;
        }
    }
    Ok(())
}
