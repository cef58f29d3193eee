"""Trains a DLRM: its 26 tables on Sparsewire, and its dense part under DistributedDataParallel.

    python examples/dlrm/train.py
    torchrun --nproc-per-node 2 examples/dlrm/train.py --checkpoint-dir ckpt
    sparsewire launch --workers 3 --checkpoint-dir ckpt -- python examples/dlrm/train.py --epochs 2

A batch is the same for any number of processes, which share it. So a run that is resumed with
another number ends as it would have, but for rounding.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import clicks
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

import sparsewire as sw

# One of these is set if something has started this process as a worker, or has named servers.
JOB_VARIABLES = ("SPARSEWIRE_SERVERS", "TORCHELASTIC_RUN_ID", "DMLC_ROLE")
DTYPES = ("float32", "bfloat16", "float16")


def embeddings_on(client: sw.Client, dim: int, lr: float, dtype: str = "float32") -> nn.Module:
    tables = {
        name: client.sparse_table(
            name, dim, sw.Adagrad(lr), sw.Normal(std=0.01, seed=seed), mode="sync", dtype=dtype
        )
        for seed, name in enumerate(clicks.CATEGORIES)
    }
    # The servers save the rows, so state dicts need not hold them.
    return sw.torch.EmbeddingCollection(tables, persistent=False)


class Dlrm(nn.Module):
    """Embeds the counts and each category, and feeds all their dot products to a perceptron."""

    def __init__(self, embeddings: nn.Module, dim: int) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.bottom = nn.Sequential(
            nn.Linear(2 * len(clicks.COUNTS), 64), nn.ReLU(), nn.Linear(64, dim)
        )
        vectors = len(clicks.CATEGORIES) + 1
        self.pairs = torch.triu_indices(vectors, vectors, offset=1).unbind()
        self.top = nn.Sequential(
            nn.Linear(dim + len(self.pairs[0]), 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, numbers: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        rows = self.embeddings(dict(zip(clicks.CATEGORIES, keys.unbind(1), strict=True)))
        summary = self.bottom(numbers)
        vectors = torch.stack([summary, *rows.values()], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([summary, products], dim=1)).squeeze(1)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--train", type=Path, help="a Criteo file; by default, data is generated")
    parser.add_argument("--test", type=Path, help="a Criteo file to evaluate on")
    parser.add_argument("--samples", type=positive, default=20_000, help="how many to generate")
    parser.add_argument("--epochs", type=positive, default=1, help="in all, with those resumed")
    parser.add_argument("--batch", type=positive, default=128, help="over all processes")
    parser.add_argument("--dim", type=positive, default=16)
    parser.add_argument(
        "--dtype", choices=DTYPES, default="float32", help="how the tables store their rows"
    )
    parser.add_argument("--lr", type=float, default=0.01, help="of the tables")
    parser.add_argument("--dense-lr", type=float, default=0.003)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda")
    parser.add_argument(
        "--checkpoint-dir",
        type=Path,
        default=os.environ.get("SPARSEWIRE_CHECKPOINT_DIR") or None,
        help="resume from here, and save here after each epoch",
    )
    args = parser.parse_args(argv)
    if (args.train is None) != (args.test is None):
        parser.error("--train and --test go together")
    return args


def load_data(args: argparse.Namespace) -> tuple[clicks.Samples, clicks.Samples]:
    if args.train is None:
        return clicks.generate(args.samples, seed=0), clicks.generate(4_000, seed=1)
    try:
        return clicks.read(args.train), clicks.read(args.test)
    except (OSError, ValueError) as error:
        sys.exit(f"train.py: {error}")


def save(
    client: sw.Client, model: Dlrm, optimizer: sw.torch.Optimizer, epoch: int, to: Path
) -> None:
    """Saves the tables, and then the file that names them, so a crash leaves a matching pair."""
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    client.save(f"epoch-{epoch}")
    torch.save({**state, "epoch": epoch}, to / "dense.pt.new")
    os.replace(to / "dense.pt.new", to / "dense.pt")


def resume(
    client: sw.Client, model: Dlrm, optimizer: sw.torch.Optimizer, source: Path | None
) -> int:
    """Returns the number of epochs that are done."""
    if source is None or not (source / "dense.pt").exists():
        return 0
    state = torch.load(source / "dense.pt", map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    if client.rank == 0:
        client.load(f"epoch-{state['epoch']}")
    client.barrier()
    return state["epoch"]


@torch.no_grad()
def evaluate(model: nn.Module, test: clicks.Samples, device: torch.device) -> dict[str, float]:
    batches = zip(test.numbers.split(4096), test.keys.split(4096), strict=True)
    scores = torch.cat([model(numbers.to(device), keys).cpu() for numbers, keys in batches])
    return {"auc": clicks.auc(test.labels, scores), "logloss": log_loss(scores, test.labels).item()}


def train_epoch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    samples: clicks.Samples,
    epoch: int,
    place: tuple[int, int],
    args: argparse.Namespace,
) -> float:
    """`place` is this worker's rank and the number of workers. Returns their samples a second."""
    (rank, workers), start = place, time.perf_counter()
    shuffle = torch.Generator().manual_seed(args.seed << 16 | epoch)
    for batch in torch.randperm(len(samples.labels), generator=shuffle).split(args.batch):
        labels, numbers, keys = samples.take(batch[rank::workers])
        scores = model(numbers.to(args.device), keys)
        loss = log_loss(scores, labels.to(args.device), reduction="sum")
        optimizer.zero_grad()
        # Both parts average over workers, whose shares of a batch may differ in size.
        (loss * workers / len(batch)).backward()
        optimizer.step()
    return len(samples.labels) / (time.perf_counter() - start)


def train(client: sw.Client, args: argparse.Namespace) -> None:
    rank, workers, device = client.rank, client.num_workers, args.device
    if rank is None or workers is None:
        sys.exit("train.py: this process has no rank: start it with torchrun or sparsewire launch")
    if device.type == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    samples, test = load_data(args)

    torch.manual_seed(args.seed)
    model = Dlrm(embeddings_on(client, args.dim, args.lr, args.dtype), args.dim).to(device)
    optimizer = sw.torch.Optimizer(model, torch.optim.Adam(model.parameters(), args.dense_lr))
    done = resume(client, model, optimizer, args.checkpoint_dir)
    parallel: nn.Module = model
    if workers > 1:
        sw.torch.init_process_group(client, "nccl" if device.type == "cuda" else "gloo")
        parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(done + 1, args.epochs + 1):
        speed = train_epoch(parallel, optimizer, samples, epoch, (rank, workers), args)
        if rank == 0:
            if args.checkpoint_dir is not None:
                save(client, model, optimizer, epoch, args.checkpoint_dir)
            report = {"epoch": epoch, "workers": workers, **evaluate(model, test, device)}
            print(json.dumps({**report, "samples_per_s": round(speed)}), flush=True)
    if rank == 0 and done >= args.epochs:
        print(json.dumps({"epoch": done, "workers": workers, **evaluate(model, test, device)}))
    if workers > 1:
        dist.barrier()
        dist.destroy_process_group()


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if not any(os.environ.get(name) for name in JOB_VARIABLES):
        server = sw.Server(workers=1, checkpoint_dir=args.checkpoint_dir)
        with server, sw.connect(server.address, rank=0) as client:
            return train(client, args)
    if args.checkpoint_dir is not None:
        # Under torchrun, `connect` starts this node's server, which reads it.
        os.environ["SPARSEWIRE_CHECKPOINT_DIR"] = str(args.checkpoint_dir)
    with sw.connect() as client:
        train(client, args)


if __name__ == "__main__":
    main()
