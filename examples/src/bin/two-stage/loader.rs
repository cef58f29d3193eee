//! The loader: makes mini-batches of samples, and pushes each as a message.

use anyhow::Result;
use sparsewire_examples::ctr::model::BATCH_SIZE;
use sparsewire_examples::ctr::{Feature, Samples, Share, generate};
use sparsewire_pipeline::{Config, Queue, Tensor, Tensors};

use crate::{Args, PATIENCE};

pub fn run(address: &str, args: &Args, config: &Config) -> Result<()> {
    let queue = Queue::connect(address, config)?;
    for step in 0..args.steps {
        let first = step * u64::from(BATCH_SIZE);
        let samples = generate::samples(first..first + u64::from(BATCH_SIZE), Share::ALL);
        queue.push(&pack(&samples)?, PATIENCE)?;
    }
    Ok(queue.close()?)
}

/// A sample is a bag of features, so the keys have one level of offsets.
fn pack(samples: &Samples) -> Result<Tensors> {
    let (mut keys, mut values, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
    for index in 0..samples.len() {
        for feature in samples.get(index).1 {
            keys.push(feature.key as i64);
            values.push(feature.value);
        }
        offsets.push(keys.len() as i64);
    }
    Ok(Tensors::new([
        Tensor::from_slice("keys", &[keys.len()], &keys)?.with_offsets(vec![offsets])?,
        Tensor::from_slice("values", &[values.len()], &values)?,
        Tensor::from_slice("labels", &[samples.len()], samples.labels())?,
    ])?)
}

pub fn unpack(message: &Tensors) -> Result<Samples> {
    let keys = message.get("keys")?;
    let features: Vec<_> = (keys.values::<i64>()?.iter())
        .zip(message.get("values")?.values::<f32>()?)
        .map(|(&key, &value)| Feature {
            key: key as u64,
            value,
        })
        .collect();
    let mut samples = Samples::default();
    for (bag, &clicked) in keys.offsets()[0]
        .windows(2)
        .zip(message.get("labels")?.values()?)
    {
        samples.push(clicked, &features[bag[0] as usize..bag[1] as usize]);
    }
    Ok(samples)
}
