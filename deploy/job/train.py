"""A worker: logistic regression on made-up clicks, in synchronous rounds."""

import numpy as np

import sparsewire as sw

STEPS, BATCH, FIELDS, FEATURES = 300, 256, 8, 10_000

with sw.connect() as client:
    weights = client.sparse_table("weights", dim=1, optimizer=sw.Adagrad(lr=0.1), mode="sync")
    truth = np.random.default_rng(0).normal(size=FEATURES)
    random = np.random.default_rng([1, client.rank])
    for step in range(STEPS):
        keys = random.integers(FEATURES, size=(BATCH, FIELDS))
        clicks = truth[keys].sum(axis=1) > 0
        chances = 1 / (1 + np.exp(-weights.pull(keys).sum(axis=(1, 2))))
        weights.push(keys.ravel(), np.repeat(chances - clicks, FIELDS)[:, None])
        if step % 50 == 0:
            print(f"step {step}: accuracy {np.mean((chances > 0.5) == clicks):.2f}")
    client.barrier()
    if client.rank == 0:
        client.save("final")
