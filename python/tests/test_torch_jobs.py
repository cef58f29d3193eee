"""PyTorch across processes, and the DLRM example. Each process has to import torch, so few run."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pytest
from support import ROOT, SPARSEWIRE, free_port, run

import sparsewire as sw

DLRM = ROOT / "examples/dlrm"
Train = Callable[..., dict[str, float]]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.syspath_prepend(DLRM)


@pytest.fixture
def train(capsys: pytest.CaptureFixture[str]) -> Train:
    """Runs the example in this process, and gives its last report."""

    def train(*arguments: object) -> dict[str, float]:
        importlib.import_module("torch").set_num_threads(1)
        importlib.import_module("train").main(list(map(str, arguments)))
        return reports(capsys.readouterr().out)[-1]

    return train


def torchrun() -> list[object]:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    return [*command, "--master-addr", "127.0.0.1", "--master-port", free_port()]


def reports(output: str) -> list[dict[str, float]]:
    return [json.loads(line[line.index("{") :]) for line in output.splitlines() if '"auc"' in line]


def test_workers_under_distributed_data_parallel() -> None:
    worker = Path(__file__).with_name("ddp_worker.py")
    output = run(*SPARSEWIRE, "launch", "--workers", 2, "--", sys.executable, worker).stdout
    assert "rank 0 passed" in output
    assert "rank 1 passed" in output


def test_the_store_of_a_process_group_has_its_time_out() -> None:
    dist, swt = map(importlib.import_module, ["torch.distributed", "sparsewire.torch"])
    with sw.Server() as server, sw.connect(server.address, rank=0, workers=1) as client:
        for options, seconds in [({"timeout": timedelta(seconds=77)}, 77), ({}, 1800)]:
            swt.init_process_group(client, "gloo", **options)
            try:
                store = dist.distributed_c10d._get_default_store()
                assert store.timeout == timedelta(seconds=seconds)
            finally:
                dist.destroy_process_group()


def test_a_launch_gives_pytorch_what_torchrun_would() -> None:
    program = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
        print("total", total.item(), "of", dist.get_node_local_rank())
        dist.destroy_process_group()
    """
    output = run(*SPARSEWIRE, "launch", "--workers", 2, "--", sys.executable, "-c", program).stdout
    assert sorted(output.splitlines()) == [f"[worker {it}] total 3 of {it}" for it in (0, 1)]


def test_lightning_accelerate_and_distributed_checkpoints(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("SPARSEWIRE_PORT", str(free_port()))
    output = run(*torchrun(), Path(__file__).with_name("tools_worker.py"), tmp_path).stdout
    assert output.count("rank 0 passed") == output.count("rank 1 passed") == 9


def test_the_dlrm_resumes_with_another_number_of_processes(
    train: Train, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    # The last batch has one sample, so that a worker gets none.
    options = ["--samples", 16 * 128 + 1]
    expected = train(*options, "--epochs", 2)

    monkeypatch.setenv("SPARSEWIRE_PORT", str(free_port()))
    first = run(
        *torchrun(), DLRM / "train.py", *options, "--epochs", 1, "--checkpoint-dir", tmp_path
    )
    assert [(it["epoch"], it["workers"]) for it in reports(first.stdout)] == [(1, 2)]
    assert abs(reports(first.stdout)[0]["logloss"] - expected["logloss"]) > 0.01

    launch = [*SPARSEWIRE, "launch", "--servers", 2, "--workers", 3, "--checkpoint-dir", tmp_path]
    second = run(*launch, "--", sys.executable, DLRM / "train.py", *options, "--epochs", 2)
    (report,) = reports(second.stdout)
    assert report.pop("samples_per_s") > 0 and expected.pop("samples_per_s") > 0
    assert report == pytest.approx(expected | {"workers": 3}, abs=2e-3)


def servers_of(launcher: int) -> list[int]:
    lists = Path(f"/proc/{launcher}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [it for it in children if "launch-server" in Path(f"/proc/{it}/cmdline").read_text()]


def contents(folder: Path) -> dict[object, bytes]:
    """Every row of the second epoch with its state, and the dense weights."""
    found = {"dense": (folder / "dense.pt").read_bytes()}
    with sw.Server(checkpoint_dir=folder) as server, sw.connect(server.address) as client:
        client.load("epoch-2")
        for name in (spec["name"] for spec in client.list_tables()):
            for batch in client.open_table(name).scan(state=True):
                for key, row, state in zip(*batch, strict=True):
                    found[name, int(key)] = row.tobytes() + state.tobytes()
    assert len(found) > 1000
    return found


@pytest.mark.skipif(not shutil.which("etcd"), reason="needs etcd")
def test_the_dlrm_ends_with_the_same_checkpoint_after_a_server_is_killed(tmp_path: Path) -> None:
    def train(folder: Path, kills: bool) -> dict[object, bytes]:
        launch = [
            *SPARSEWIRE,
            "launch",
            "--replicas",
            2,
            "--workers",
            2,
            "--checkpoint-dir",
            folder,
        ]
        command = [*launch, "--", sys.executable, "-u", DLRM / "train.py", "--samples", 4096]
        with subprocess.Popen(
            [*map(str, command), "--epochs=2"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as job:
            next(line for line in job.stdout if '"auc"' in line)
            if kills:
                time.sleep(0.1)
                os.kill(servers_of(job.pid)[0], signal.SIGKILL)
            output = job.stdout.read()
        assert job.returncode == 0, output
        assert ("is started again" in output) == kills
        return contents(folder)

    assert train(tmp_path / "disturbed", True) == train(tmp_path / "calm", False)


def test_the_dlrm_learns_generated_data(train: Train) -> None:
    assert train()["auc"] >= 0.70


def test_the_dlrm_learns_criteo(train: Train, request: pytest.FixtureRequest) -> None:
    if request.config.getoption("--data") is None:
        pytest.skip("needs Criteo's files: scripts/test-python --data DIR")
    data = Path(request.config.getoption("--data"))
    assert (
        train("--train", data / "criteo-train.csv", "--test", data / "criteo-test.csv")["auc"]
        >= 0.70
    )


def test_both_criteo_forms_read_alike_and_a_bad_line_is_named(tmp_path: Path) -> None:
    clicks, criteo = map(importlib.import_module, ["clicks", "criteo"])
    cells = ["1", "", "-1", *["6"] * 11, "ff", *[""] * 25]
    native, kaggle = tmp_path / "native.tsv", tmp_path / "kaggle.csv"
    native.write_text("\t".join(cells))
    kaggle.write_text(f"Id,{','.join(criteo.COLUMNS)}\r\n9,{','.join(cells)}\r\n")
    for samples in (clicks.read(native), clicks.read(kaggle)):
        assert samples.labels.tolist() == [1]
        assert samples.keys[0, :2].tolist() == [255, criteo.MISSING]
        assert samples.numbers[0, [0, 1, 2, 13, 14]].tolist() == pytest.approx(
            [0, 0, 1.94591, 1, 0]
        )
    kaggle.write_text(kaggle.read_text() + "9,1,2\n")
    with pytest.raises(ValueError, match=r"kaggle.csv:3: expected 41 fields, found 3"):
        clicks.read(kaggle)


def test_auc_counts_ties_as_half() -> None:
    tensor = importlib.import_module("torch").tensor
    assert (
        importlib.import_module("clicks").auc(tensor([0, 0, 1, 1]), tensor([1, 2, 2, 3])) == 3.5 / 4
    )
