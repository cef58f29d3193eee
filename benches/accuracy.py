"""The examples' AUC on real samples, with rows in fewer bits and in 32. `benches/run` runs it."""

import json
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from checked import Figures, Run, Server, main, require
from harness.processes import output_of

import sparsewire as sw

DTYPES = ("float32", "bfloat16", "float16")
# A model that has learned nothing would score alike in any type.
LEAST_AUC = 0.6


def compared(scores: dict[str, list[dict[str, float]]]) -> Figures:
    """Each type's mean AUC over its runs."""
    aucs = {dtype: statistics.mean(it["auc"] for it in runs) for dtype, runs in scores.items()}
    require(aucs["float32"] >= LEAST_AUC, f"the model did not learn: {aucs}")
    losses = {runs[0]["logloss"] for runs in scores.values()}
    require(len(losses) == len(scores), "two types gave the very same loss")
    return {f"{dtype}_auc": auc for dtype, auc in aucs.items()}


def ctr(run: Run, program: str, train: str, test: str) -> Figures:
    """With one worker, the result is the same in every run."""
    command = [program, "--train", train, "--test", test, "--workers", 1, "--servers", 1, "--json"]
    command += ["--epochs", 1] if run.quick else []
    lines = {dtype: output_of([*command, "--dtype", dtype], run.both)[-1] for dtype in DTYPES}
    return compared({dtype: [json.loads(line)] for dtype, line in lines.items()})


def dlrm(run: Run, train_file: str, test_file: str, dim: str, *dtypes: str) -> Figures:
    """Trains in each type, from three seeds. For int8, a follower serves the model of float32."""
    sys.path.append(str(Path(__file__).parents[1] / "examples" / "dlrm"))
    import torch
    import train

    os.sched_setaffinity(0, run.both)
    torch.set_num_threads(1)
    args = train.parse_arguments(["--train", train_file, "--test", test_file, "--dim", dim])
    (samples, test), scores = train.load_data(args), defaultdict(list)
    for args.seed in range(1 if run.quick else 3):
        for dtype in ("float32", *(it for it in dtypes if it != "int8")):
            server = Server(run, run.both, "--workers", 1)
            client = run.enter_context(sw.connect(server.address, rank=0))
            torch.manual_seed(args.seed)
            model = train.Dlrm(train.embeddings_on(client, args.dim, args.lr, dtype), args.dim)
            dense = torch.optim.Adam(model.parameters(), args.dense_lr)
            train.train_epoch(model, sw.torch.Optimizer(model, dense), samples, 1, (0, 1), args)
            scores[dtype].append(train.evaluate(model, test, args.device))
            if dtype == "float32" and "int8" in dtypes:
                follower = Server(run, run.both, "--follow", server.address, "--dtype", "int8")
                follower.catch_up()
                tables = {it: follower.client.open_table(it) for it in train.clicks.CATEGORIES}
                model.embeddings = sw.torch.EmbeddingCollection(tables)
                scores["int8"].append(train.evaluate(model, test, args.device))
    return compared(scores)


if __name__ == "__main__":
    main(__doc__, ctr, dlrm)
