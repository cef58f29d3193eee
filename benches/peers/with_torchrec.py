"""The DLRM example with TorchRec's tables, under its DistributedModelParallel on gloo.

It takes the example's model, data, loop and options. Start it with torchrun.
"""

import json

import clicks
import torch
import torch.distributed as dist
import torchrec
import train
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.optimizers import in_backward_optimizer_filter


class Embeddings(nn.Module):
    """Takes and gives a tensor for each category, as the example's do."""

    def __init__(self, sizes: list[int], dim: int) -> None:
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(
                size,
                dim,
                name,
                feature_names=[name],
                init_fn=lambda it: nn.init.normal_(it, std=0.01),
            )
            for name, size in zip(clicks.CATEGORIES, sizes, strict=True)
        ]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        keys = torch.cat(list(inputs.values()))
        features = torchrec.KeyedJaggedTensor(list(inputs), keys, lengths=torch.ones_like(keys))
        rows = self.bags(features).to_dict()
        return {name: rows[name] for name in inputs}


def renumber(*parts: clicks.Samples) -> list[int]:
    """Its tables are arrays, so keys are numbered from 0, off the clock. Returns their counts."""
    sizes = []
    for column in range(len(clicks.CATEGORIES)):
        distinct = torch.cat([part.keys[:, column] for part in parts]).unique()
        for part in parts:
            part.keys[:, column] = torch.searchsorted(distinct, part.keys[:, column].contiguous())
        sizes.append(len(distinct))
    return sizes


def main() -> None:
    args = train.parse_arguments(None)
    dist.init_process_group("gloo")
    rank, workers = dist.get_rank(), dist.get_world_size()
    samples, test = train.load_data(args)
    torch.manual_seed(args.seed)
    model = train.Dlrm(Embeddings(renumber(samples, test), args.dim), args.dim)
    _apply_optimizer_in_backward(
        torch.optim.Adagrad, model.embeddings.parameters(), {"lr": args.lr}
    )
    # Whole tables on its fused kernel, which steps them in the backward pass.
    fused = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(workers, "cpu"), constraints=dict.fromkeys(clicks.CATEGORIES, fused)
    )
    sharders = [EmbeddingBagCollectionSharder(fused_params={"eps": 1e-10})]
    plan = planner.collective_plan(model, sharders, dist.GroupMember.WORLD)
    parallel = DistributedModelParallel(model, device=args.device, plan=plan, sharders=sharders)
    dense = [it for _, it in in_backward_optimizer_filter(parallel.named_parameters())]
    optimizer = torch.optim.Adam(dense, args.dense_lr)
    speed = train.train_epoch(parallel, optimizer, samples, 1, (rank, workers), args)
    report = train.evaluate(parallel, test, args.device)
    if rank == 0:
        print(json.dumps({**report, "samples_per_s": speed, "version": torchrec.__version__}))
    dist.destroy_process_group()


main()
