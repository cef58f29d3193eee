"""What scripts/test-kubernetes runs, in namespaces and on a copy of deploy/."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from control_plane import CORE, ControlPlane, eventually, run
from kubelet import Kubelet, Pod, fetch

APPS = "/apis/apps/v1/namespaces/default"
JOB = "/apis/batch/v1/namespaces/default/jobs/train"
SERVER, WORKER = r"sparsewire-\d", r"train-.*"
SLOW = Path("slow").absolute()
START = time.monotonic()


def passed(what: str) -> None:
    print(f"ok {time.monotonic() - START:3.0f} s  {what}")


def edit(path: str, old: str, new: str) -> None:
    text = Path(path).read_text()
    assert old in text, f"{path} has no {old!r}"
    Path(path).write_text(text.replace(old, new))


@contextlib.contextmanager
def edited(path: str, old: str, new: str) -> Iterator[None]:
    text = Path(path).read_text()
    edit(path, old, new)
    yield
    Path(path).write_text(text)


def apply(folder: str, *options: str) -> str:
    return run("kubectl", "apply", "--validate=strict", "-k", f"deploy/{folder}", *options)


def validate() -> None:
    for folder, name in (("cluster", "sparsewire"), ("job", "train")):
        with edited(f"deploy/{folder}/kustomization.yaml", "# components", "components"):
            items = json.loads(apply(folder, "--dry-run=server", "--output=json"))["items"]
        pods = {
            it["metadata"]["name"]: it["spec"]["template"]["spec"]
            for it in items
            if "template" in it.get("spec", {})
        }
        assert [key for key, pod in pods.items() if "rdma/" in json.dumps(pod)] == [name]
        assert pods[name]["containers"][0]["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
        assert pods[name]["securityContext"]["runAsUser"] == 0
    passed("the manifests are valid with RDMA")

    for old, new, complaint in (
        ("readinessProbe", "readynessProbe", "unknown field"),
        ("limits: {memory: 16Gi}", "limits: {memory: 1Gi}", "must be less than or equal"),
    ):
        with edited("deploy/cluster/servers.yaml", old, new):
            try:
                outcome = apply("cluster", "--dry-run=server")
            except RuntimeError as error:
                outcome = str(error)
        assert complaint in outcome, outcome
    passed("broken manifests are refused")


def weights(checkpoint: str) -> dict[int, int]:
    """The bits of each key's row."""
    run("sparsewire", "checkpoint", "export", checkpoint, "--table=weights", "-o", "rows")
    data = Path("rows").read_bytes()
    os.remove("rows")
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    keys, rows = (data[start:][slice(*header[it]["data_offsets"])] for it in ("keys", "weights"))
    return dict(zip(memoryview(keys).cast("q"), memoryview(rows).cast("I"), strict=True))


def status_of(server: Pod) -> Any:
    return json.loads(server.execute("sparsewire", "cluster", "status", "localhost:7070", "--json"))


def addresses(status: Any, state: str) -> set[str]:
    return {it["address"] for it in status["servers"] if it["state"] == state}


class Trial:
    def __init__(self, api: ControlPlane) -> None:
        self.api, self.kubelet = api, Kubelet(api)

    def servers(self) -> list[Pod]:
        return [it for it in self.kubelet.named(SERVER) if it.kill_at is None]

    def is_rolled_out(self, name: str) -> bool:
        found = self.api.get(f"{APPS}/statefulsets/{name}")
        status = found["status"]
        is_current = status.get("observedGeneration") == found["metadata"]["generation"]
        return is_current and status.get("updatedReplicas") == status.get("readyReplicas") == 3

    def logs(self, pattern: str) -> str:
        return "".join(it.log.read_text() for it in self.kubelet.named(pattern))

    def has_job_ended(self) -> bool:
        status = self.api.get(JOB)["status"]
        assert not status.get("failed"), "a worker has failed"
        return status.get("succeeded") == 2

    def await_a_step(self) -> None:
        def ticks() -> int:
            assert not self.has_job_ended(), "the job has ended too soon"
            return self.logs(r"train-0-.*").count("tick")

        before = ticks()
        eventually("a step of training", lambda: ticks() >= before + 2)

    def may_evict(self, name: str) -> bool:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        status, text = self.api.call("POST", f"{CORE}/pods/{name}/eviction?dryRun=All", eviction)
        assert status in (201, 429), text
        return status == 201

    def start(self) -> None:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.api.change("PATCH", CORE, {"metadata": {"labels": labels}})
        token = f"--from-literal=token={secrets.token_hex(16)}"
        run("kubectl", "create", "secret", "generic", "sparsewire-token", token)
        # The job dawdles while this file exists, so that it outlasts what is done to the servers.
        SLOW.touch()
        step = "        keys = random"
        pause = f"        print('tick'); time.sleep(0.7 * os.path.exists('{SLOW}'))\n"
        edit("deploy/job/train.py", step, pause + step)
        edit("deploy/job/train.py", "import numpy", "import os, time, numpy")
        apply("job")
        eventually("the workers to miss the servers", lambda: "sparsewire:" in self.logs(WORKER))
        apply("cluster")
        eventually("the servers", lambda: self.is_rolled_out("sparsewire"))
        self.await_a_step()
        passed("a job that is started first waits for the cluster to form")

    def restart_servers(self) -> None:
        def is_over() -> bool:
            for server in self.servers():
                page = fetch(f"http://{server.ip}:9090/metrics", 5) or ""
                for line in page.splitlines():
                    if line.startswith("sparsewire_cluster_short_shards "):
                        assert line.endswith(" 0"), f"{server.name}: {line}"
                        seen.add(server)
            return self.is_rolled_out("sparsewire")

        old, seen = self.servers(), set()
        run("kubectl", "rollout", "restart", "statefulset/sparsewire")
        eventually("the rolling restart", is_over)
        assert len(seen) >= 3, "the metrics were not read"
        assert [it.statuses[-1:] for it in old] == [[0]] * 3, "a server did not stop cleanly"
        assert "without a drain" not in self.logs(SERVER)
        self.await_a_step()
        passed("in a rolling restart each server drains, and no shard lacks a copy")

    def lose_a_node(self) -> None:
        victim, other, _ = self.servers()
        eventually("the budget to allow an eviction", lambda: self.may_evict(other.name))
        self.kubelet.has_room = False
        victim.vanish()
        eventually("the budget to forbid it", lambda: not self.may_evict(other.name))
        self.kubelet.has_room = True
        eventually("the budget to allow it again", lambda: self.may_evict(other.name))
        status = status_of(other)
        assert not status["short_shards"], status
        assert f"{victim.ip}:7070" not in addresses(status, "up"), status
        self.await_a_step()
        passed("after a node's loss, no server may be evicted until all copies are back")

    def restart_etcd(self) -> None:
        run("kubectl", "rollout", "restart", "statefulset/sparsewire-etcd")
        eventually("the restart of etcd", lambda: self.is_rolled_out("sparsewire-etcd"))
        self.await_a_step()
        passed("etcd restarts under the job")

    def finish(self) -> None:
        SLOW.unlink()
        eventually("the job's end", self.has_job_ended)
        launch = (
            "sparsewire launch --workers 2 --checkpoint-dir plain -- python deploy/job/train.py"
        )
        run(*launch.split())
        expected = weights("plain/final")
        assert len(expected) == 10_000
        assert weights("volumes/sparsewire-checkpoints/final") == expected
        self.servers()[0].execute("sparsewire", "cluster", "verify", "sparsewire:7070")
        passed("the job ends with the bits of an undisturbed one")

    def lose_all_servers(self) -> None:
        old = self.servers()
        self.kubelet.has_room = False
        for server in old:
            server.vanish()
        self.kubelet.has_room = True
        eventually("new servers", lambda: len(self.servers()) == 3)
        server = self.servers()[0]
        eventually("one to listen", lambda: "listening on" in server.log.read_text())
        gone = {f"{it.ip}:7070" for it in old}
        eventually("their silence to count", lambda: addresses(status_of(server), "away") == gone)
        assert not self.api.get(f"{APPS}/statefulsets/sparsewire")["status"].get("readyReplicas")
        for address in gone:
            server.execute("sparsewire", "cluster", "forget", "localhost:7070", address)
        eventually("the servers", lambda: self.is_rolled_out("sparsewire"))
        code = "import sparsewire as sw; c = sw.connect('localhost:7070')"
        server.execute("python", "-c", f"{code}; c.load('final'); c.save('again')")
        assert weights("volumes/sparsewire-checkpoints/again") == weights("plain/final")
        passed("after the loss of all servers, forget and load bring the tables back")


def main() -> None:
    is_long = os.environ["SPARSEWIRE_LONG_TESTS"] == "1"
    run("ip", "link", "set", "lo", "up")
    api = ControlPlane()
    validate()
    trial = Trial(api)
    trial.start()
    trial.restart_servers()
    trial.lose_a_node()
    if is_long:
        trial.restart_etcd()
    trial.finish()
    if is_long:
        trial.lose_all_servers()


if __name__ == "__main__":
    main()
