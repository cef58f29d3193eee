"""Random sequences of habits give PyTorch's results. ddp_worker.py runs them on two workers."""

import os

import pytest
from habits import MODULES, RULES, Case, compare

SEEDS = len(RULES) * (10 if os.environ.get("SPARSEWIRE_LONG_TESTS") else 1)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("kind", ["bounded", "sparse"])
@pytest.mark.parametrize("module", MODULES)
def test_a_program_gives_pytorchs_results(client, module, kind):
    for seed in range(SEEDS):
        compare(Case(module, kind == "sparse", seed), client, length=30)
