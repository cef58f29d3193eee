"""One worker of test_torch_jobs.py: Lightning, Accelerate and torch.distributed.checkpoint.

Each trains a plain model and one with tables, is interrupted, and resumes in a new model.
"""

import itertools
import os
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import sparsewire as sw

ROWS, DIM = 20, 4
DATA = torch.randint(ROWS, (64, 4), generator=torch.Generator().manual_seed(0))
SETTINGS = {"lr": 0.05, "eps": 1e-3}
# The first steps overflow at this scale.
SCALE = 2.0**20
_prefixes = map("{}.".format, itertools.count())


class Model(nn.Module):
    """With a client it is converted. One table is bounded, and one sparse if `has_sparse`."""

    def __init__(self, client, seed, has_sparse=True):
        super().__init__()
        torch.manual_seed(seed)
        self.user, self.items = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM)
        self.head = nn.Linear(DIM, 1)
        self.has_tables = client is not None
        if self.has_tables:
            sparse, prefix = ["items"] * has_sparse, next(_prefixes)
            sw.torch.convert(self, client, sw.Adam(**SETTINGS), sparse=sparse, prefix=prefix)

    def forward(self, keys):
        scores = self.head(self.user(keys[:, 0]) * self.items(keys[:, 1:])).squeeze(1)
        return (scores.float() - keys[:, 0] % 2).square().mean()

    def optimizer(self):
        adam = torch.optim.Adam(self.parameters(), **SETTINGS)
        optimizer = sw.torch.Optimizer(self, adam) if self.has_tables else adam
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, keys):
        return self.model(keys)

    def on_before_optimizer_step(self, _optimizer):
        if self.global_rank == 0:
            assert len(grad_norm(self, 2)) == 5

    def configure_optimizers(self):
        optimizer, schedule = self.model.optimizer()
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lightning(client, directory, precision):
    path = directory / "lightning.ckpt"
    for epochs in (1, 3):
        options = {"precision": precision}
        if precision == "16-mixed":
            # On the CPU, Lightning's own choice would be bfloat16 with no scaler.
            scaler = torch.amp.GradScaler("cpu", init_scale=SCALE)
            options = {"plugins": MixedPrecision(precision, "cpu", scaler)}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.05,
            gradient_clip_algorithm="value" if precision == "bf16-mixed" else "norm",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            **options,
        )
        task = Task(Model(client, seed=epochs))
        trainer.fit(task, DataLoader(DATA, 4), ckpt_path=path if epochs > 1 else None)
        trainer.save_checkpoint(path)
    return task.model


def with_accelerate(client, directory, precision):
    for epochs in (range(1), range(1, 3)):
        accelerate.state.AcceleratorState._reset_state()
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
        )
        if precision == "fp16":
            # Accelerate makes a scaler only for an accelerator.
            accelerator.native_amp = True
            accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=SCALE)
        model = Model(client, seed=epochs[0])
        parts = accelerator.prepare(model, *model.optimizer(), DataLoader(DATA, 4))
        parallel, optimizer, schedule, loader = parts
        assert isinstance(parallel, DistributedDataParallel)
        if epochs[0]:
            accelerator.load_state(directory / "accelerate")
        for keys in itertools.chain.from_iterable(loader for _ in epochs):
            with accelerator.accumulate(parallel):
                accelerator.backward(parallel(keys))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(parallel.parameters(), 0.05)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        accelerator.save_state(directory / "accelerate")
        accelerator.wait_for_everyone()
    return accelerator.unwrap_model(parallel, keep_fp32_wrapper=False)


def with_distributed_checkpoint(client, directory, kind):
    has_sparse = "sparse" in kind
    options = StateDictOptions(flatten_optimizer_state_dict="flat" in kind)
    for part, batches in enumerate(DATA.view(2, 4, 2, 4, 4)):
        model = Model(client, part, has_sparse)
        if part and has_sparse and client is not None:
            model.items.load_state_dict({"weight": torch.ones(2, DIM)})
        parallel, (optimizer, _) = DistributedDataParallel(model), model.optimizer()
        if part:
            state = dict(
                zip(
                    ["model", "optimizer"],
                    get_state_dict(parallel, optimizer, options=options),
                    strict=True,
                )
            )
            planner = sw.torch.LoadPlanner() if has_sparse else None
            dcp.load(state, checkpoint_id=directory / "dcp", planner=planner)
            set_state_dict(
                parallel,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
                options=options,
            )
        for keys in batches[:, dist.get_rank()]:
            optimizer.zero_grad()
            parallel(keys).backward()
            optimizer.step()
        if not part:
            state = dict(
                zip(
                    ["model", "optimizer"],
                    get_state_dict(parallel, optimizer, options=options),
                    strict=True,
                )
            )
            dcp.save(state, checkpoint_id=directory / "dcp")
    return model


RUNS = [
    *((with_distributed_checkpoint, it) for it in ("bounded", "sparse", "flat sparse")),
    *((with_lightning, it) for it in ("32-true", "bf16-mixed", "16-mixed")),
    *((with_accelerate, it) for it in ("no", "bf16", "fp16")),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with sw.connect() as client:
        sw.torch.init_process_group(client, "gloo")
        for number, (run, option) in enumerate(RUNS):
            states = []
            for place, it in enumerate([None, client]):
                model = run(it, Path(sys.argv[1], f"{number}-{place}"), option)
                states.append({k: v for k, v in model.state_dict().items() if k != "items.keys"})
            assert_close(*states, atol=1e-5, rtol=0)
            for start in range(4):
                untrained = Model(None, start).user.weight
                assert (states[1]["user.weight"] - untrained).abs().max() > 0.01
            os.write(1, f"rank {client.rank} passed {run.__name__} {option}\n".encode())
        dist.destroy_process_group()
