"""The manual's Python and shell snippets, as they stand. The Rust ones are doctests."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SPARSEWIRE, run, script

PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "benches/*.md")
    for path in ROOT.glob(pattern)
)
PROGRAMS = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
# Snippets name fixed ports and leave servers running.
ISOLATED = shlex.split("unshare --map-root-user --net --pid --fork --kill-child --mount-proc")

# Shell snippets that are not run here, by how they start. Their flags and paths are checked.
RUN_ELSEWHERE = {
    "cargo run --release --bin ctr    # trains": "its second line is what runs these tests",
    "cargo test": "a step of scripts/test",
    "RUSTFLAGS": "a step of scripts/test",
    "scripts/test-python": "a step of scripts/test",
    "pip install": "scripts/test-packages",
    "export SPARSEWIRE_TOKEN=$(openssl": "scripts/test-launchers, on fewer nodes",
    "sparsewire serve --listen node1:7070 --etcd": "ps-server/tests/it/replication",
    "kubectl create secret": "scripts/test-kubernetes",
    "python examples/dlrm": "test_torch_jobs.py, on fewer samples",
    "sparsewire bench": "ps-server/tests/it/bench.rs, on smaller tables",
    "benches/run": "it takes an idle machine and its peers",
    "scripts/simulate": "it takes hours; sim/tests run fewer seeds and a smaller job",
}

# A reader gives each server a terminal, waits until it listens, and ends --watch with Ctrl-C.
SHELL = r"""
set -e
ip link set lo up
servers=()
await_servers() {
    for n in "${!servers[@]}"; do
        until grep -qs listening "log$n"; do kill -0 "${servers[n]}"; sleep 0.1; done
    done
}
sparsewire() {
    if [[ $1 == serve ]]; then $SPARSEWIRE "$@" >"log${#servers[@]}" & servers+=($!); return; fi
    await_servers
    if [[ $* == *--watch* ]]; then $SPARSEWIRE "$@" | grep -m1 -i server; else $SPARSEWIRE "$@"; fi
}
curl() { await_servers; command curl --noproxy '*' "$@"; }
cargo() {
    while [[ $1 != --bin ]]; do shift; done
    local program=$PROGRAMS/$2
    shift 2
    [[ $1 != -- ]] || shift
    [[ $program != */echo-client ]] || until ss -ltn | grep -q :7070; do sleep 0.1; done
    "$program" "$@"
}
"""
TRAIN = """
import sparsewire as sw
with sw.connect() as client:
    client.barrier()
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def shell_blocks(are_run):
    return [
        pytest.param(block, id=f"{page}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, "sh"))
        if block.startswith(tuple(RUN_ELSEWHERE)) != are_run
    ]


@functools.cache
def why_no_shell():
    if missing := [tool for tool in ("unshare", "ip", "ss", "curl") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    if not (PROGRAMS / "ctr").exists():
        return "the examples are not built: run cargo build"
    return subprocess.run([*ISOLATED, "true"], capture_output=True, text=True).stderr


def run_shell(text, folder):
    if reason := why_no_shell():
        pytest.skip(reason)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    settings = {"PATH": path, "PROGRAMS": str(PROGRAMS), "SPARSEWIRE": shlex.join(SPARSEWIRE)}
    commands = f"{SHELL}{text}\nawait_servers"
    return run(*ISOLATED, "bash", "-c", commands, cwd=folder, env=os.environ | settings)


def save_a_checkpoint(directory):
    code = """
        with sw.Server(checkpoint_dir=sys.argv[1]) as server, sw.connect(server.address) as client:
            client.sparse_table("items", 2, sw.SGD(lr=1)).push([7], [[1, 2]])
            client.save("step-100")
    """
    run(*script(code), directory)


@pytest.mark.parametrize("block", shell_blocks(are_run=True))
def test_a_shell_snippet_runs(block, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    for name in ("a9a", "a9a.t"):
        (tmp_path / name).write_text("+1 1:1 3:1\n-1 2:1 3:1\n" * 100)
    if "/shared/ckpt/step-100" in block:
        save_a_checkpoint(tmp_path / "ckpt")
    if "--replicas" in block and not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    if block.startswith("sparsewire stats"):
        block = f"sparsewire serve --listen 127.0.0.1:7070\n{block}"
    stand_ins = {"/shared": str(tmp_path), "node1": "127.0.0.1", "node2": "127.0.0.2"}
    for name, stand_in in stand_ins.items():
        block = block.replace(name, stand_in)
    run_shell(block, tmp_path)


@pytest.mark.parametrize("block", shell_blocks(are_run=False))
def test_other_shell_snippets_name_flags_and_files_that_exist(block):
    for line in block.splitlines():
        words = shlex.split(line, comments=True)
        for word in words:
            if word.startswith(("scripts/", "benches/", "examples/")):
                assert (ROOT / word).exists(), line
        if "sparsewire" in words and "cargo" not in words:
            own = words[words.index("sparsewire") + 1 :]
            run(*SPARSEWIRE, *own[: own.index("--") if "--" in own else None], "--help")


def test_every_page_with_python_is_tested():
    pages = {page for page in PAGES if blocks(page, "python")}
    # test_torch.py and test_torch_jobs.py run docs/pytorch.md.
    assert pages == {"README.md"} | {
        f"docs/{name}.md"
        for name in (
            "python",
            "porting",
            "pytorch",
            "pipeline",
            "checkpoints",
            "storage",
            "serving",
        )
    }


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/porting.md", "docs/storage.md", "docs/serving.md"]
)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path):
    run(*script("\n".join(blocks(page, "python"))), cwd=tmp_path)


def test_an_export_opens_in_numpy(tmp_path):
    save_a_checkpoint(tmp_path)
    export = ["checkpoint", "export", "step-100", "--table", "items"]
    run(*SPARSEWIRE, *export, "--output", "items.safetensors", cwd=tmp_path)
    (code,) = blocks("docs/checkpoints.md", "python")
    run(*script(code), cwd=tmp_path)


def test_the_pipelines_snippets_work_with_each_other(tmp_path):
    trainer, loader, ragged, dataset, stage, caller = blocks("docs/pipeline.md", "python")
    prelude = """
import numpy as np, sparsewire as sw
x = np.ones(2)
batches, keys, words = [x, 2 * x], np.arange(3), np.arange(5)
train, model = print, np.negative
"""
    through_a_loader = """
queue = sw.Queue(capacity=1, listen="127.0.0.1:0")
queue.push({"x": 3 * x})
queue.close()
for batch in torch.utils.data.DataLoader(Batches(queue), None, num_workers=1):
    print(batch["x"])
"""
    programs = {
        "trainer": trainer,
        "loader": loader + ragged,
        "dataset": f"import torch\n{dataset}{through_a_loader}",
        "stage": f"{stage}print(batch.name)",
        "caller": f"{caller}print(y)",
    }
    for name, code in programs.items():
        (tmp_path / f"{name}.py").write_text(prelude + code)
    commands = """
        python trainer.py & until ss -ltn | grep -q :7071; do sleep 0.1; done
        python loader.py; wait $!
        python dataset.py
        python stage.py >stage.out & python caller.py; wait $!; cat stage.out
    """
    assert run_shell(commands, tmp_path).stdout.splitlines() == [
        "[1. 1.]",
        "[2. 2.]",
        "tensor([3., 3.], dtype=torch.float64)",
        "[-1. -1.]",
        "forward",
    ]
