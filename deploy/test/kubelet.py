"""A stand-in for the scheduler, the kubelets and DNS, which runs containers as plain processes.

A pod gets a new address, its variables, volumes and probes, and SIGTERM with its grace period.
Images, users, resource limits and network policies have no effect.
"""

import base64
import contextlib
import os
import re
import signal
import subprocess
import threading
import time
import traceback
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from control_plane import CORE, ControlPlane, run

NODES = 3
TICK_S = 0.2
SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
# What an image would bring.
IMAGE_VARIABLES = ("PATH", "HOME", "PYTHONPATH", "SPARSEWIRE_SPIN")


def spawn(work: Callable[[], None]) -> None:
    def guarded() -> None:
        try:
            work()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=guarded, daemon=True).start()


def fetch(url: str, timeout_s: float) -> str | None:
    try:
        with urllib.request.urlopen(url, timeout=timeout_s) as answer:
            return answer.read().decode()
    except OSError:
        return None


class Pod:
    def __init__(self, api: ControlPlane, pod: Any, number: int) -> None:
        self.api, self.metadata, self.spec = api, pod["metadata"], pod["spec"]
        self.name, self.ip = self.metadata["name"], f"198.51.100.{number}"
        self.link, self.path = f"pod{number}", f"{CORE}/pods/{self.name}"
        self.log = Path(f"{self.name}.{number}.log")
        self.log.touch()
        ordinal = re.search(r"-(\d+)(-|$)", self.name)
        self.node = f"node-{int(ordinal[1]) % NODES}"
        self.kill_at: float | None = None
        self.statuses: list[int] = []
        self.has_ended = False

    def stop(self, grace_s: float) -> None:
        if self.kill_at is None:
            self.kill_at = time.monotonic() + grace_s

    def vanish(self) -> None:
        """As when its node loses power."""
        run("ip", "link", "set", self.link, "down")
        self.stop(0)
        self.remove()

    def remove(self) -> None:
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.metadata["uid"]}}
        self.api.change("DELETE", self.path, options)

    def report(self, phase: str, is_ready: bool = False) -> None:
        ready = {"type": "Ready", "status": str(is_ready)}
        ready["lastTransitionTime"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        status = {"phase": phase, "podIPs": [{"ip": self.ip}], "conditions": [ready]}
        patch = {"metadata": {"uid": self.metadata["uid"]}, "status": status | {"podIP": self.ip}}
        self.api.change("PATCH", f"{self.path}/status", patch)

    def live(self) -> None:
        binding = {"metadata": {"name": self.name}, "target": {"name": self.node}}
        self.api.change("POST", f"{self.path}/binding", binding)
        sandbox = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec sleep infinity"],
            stdout=subprocess.PIPE,
        )
        sandbox.stdout.readline()
        self.enter = ["nsenter", f"--target={sandbox.pid}", "--net", "--mount", "--uts"]
        run(*f"ip link add {self.link} type veth peer name eth0 netns {sandbox.pid}".split())
        run("ip", "link", "set", self.link, "master", "pods", "up")
        network = f"ip address add {self.ip}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        run(*self.enter, "sh", "-ec", f"{network}; hostname {self.name}; mount -t tmpfs none /srv")
        self.report("Pending")

        (main,) = self.spec["containers"]
        self.mount(main)
        succeeded = all(self.contain(it, "Pending") for it in self.spec.get("initContainers", []))
        succeeded = succeeded and self.contain(main, "Running")
        while self.spec["restartPolicy"] == "Always" and self.kill_at is None:
            time.sleep(1)
            succeeded = self.contain(main, "Running")
        run("ip", "link", "delete", self.link)
        sandbox.kill()
        sandbox.wait()
        self.report("Succeeded" if succeeded else "Failed")
        self.has_ended = True

    def mount(self, container: Any) -> None:
        volumes = {it["name"]: it for it in self.spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            if claim:
                self.api.get(f"{CORE}/persistentvolumeclaims/{claim}")
            folder = Path("volumes", claim or f"{self.link}-{mount['name']}").absolute()
            folder.mkdir(parents=True, exist_ok=True)
            if "configMap" in volume:
                files = self.api.get(f"{CORE}/configmaps/{volume['configMap']['name']}")["data"]
                for name, text in files.items():
                    (folder / name).write_text(text)
            assert mount["mountPath"].startswith(("/srv/", "/dev/shm")), mount
            run(*self.enter, "mount", "-o", "bind,X-mount.mkdir", str(folder), mount["mountPath"])

    def value(self, variable: Any) -> str:
        if "value" in variable:
            return variable["value"]
        if key := variable["valueFrom"].get("secretKeyRef"):
            secret = self.api.get(f"{CORE}/secrets/{key['name']}")
            return base64.b64decode(secret["data"][key["key"]]).decode()
        fields = {"metadata.name": self.name, "status.podIP": self.ip, "spec.nodeName": self.node}
        for kind in ("annotations", "labels"):
            for name, text in self.metadata.get(kind, {}).items():
                fields[f"metadata.{kind}['{name}']"] = text
        return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def execute(self, *command: str) -> str:
        """As `kubectl exec` does."""
        variables = [f"{name}={text}" for name, text in self.variables.items()]
        return run(*self.enter, "env", "-i", *variables, *command)

    def contain(self, container: Any, phase: str) -> bool:
        """Runs a container to its end, and returns whether it succeeded."""
        own = {it["name"]: self.value(it) for it in container["env"]}
        self.variables = {name: os.environ[name] for name in IMAGE_VARIABLES} | own
        command = [
            re.sub(r"\$\((\w+)\)", lambda it: own.get(it[1], it[0]), word)
            for word in container["command"] + container.get("args", [])
        ]
        if not self.spec.get("shareProcessNamespace"):
            command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *command]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                self.enter + command,
                env=self.variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.report(phase)
        self.watch(container, process, phase)
        self.statuses.append(process.returncode)
        self.report(phase)
        return process.returncode == 0

    def watch(self, container: Any, process: subprocess.Popen, phase: str) -> None:
        probes = {kind: Probe(self.ip, container, kind) for kind in ("startup", "liveness")}
        readiness = Probe(self.ip, container, "readiness")
        was_ready, sent = False, None
        while process.poll() is None:
            if self.kill_at is not None:
                due = signal.SIGKILL if time.monotonic() >= self.kill_at else signal.SIGTERM
                if due != sent:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, sent := due)
            has_started = probes["startup"].passes or probes["startup"].poll()
            if has_started and self.kill_at is None:
                probes["liveness"].poll()
            for kind, probe in probes.items():
                assert not probe.has_failed, f"{self.name} has failed its {kind} probe"
            is_ready = has_started and readiness.poll() and phase == "Running"
            if is_ready != was_ready:
                self.report(phase, was_ready := is_ready)
            time.sleep(TICK_S / 2)


class Probe:
    def __init__(self, ip: str, container: Any, kind: str) -> None:
        self.spec = container.get(f"{kind}Probe")
        self.passes, self.has_failed = self.spec is None, False
        self.failures, self.due_at = 0, 0.0
        if self.spec:
            target = self.spec["httpGet"]
            ports = {it["name"]: it["containerPort"] for it in container["ports"]}
            self.url = f"http://{ip}:{ports[target['port']]}{target['path']}"

    def poll(self) -> bool:
        if self.spec and time.monotonic() >= self.due_at:
            self.due_at = time.monotonic() + self.spec["periodSeconds"]
            is_good = fetch(self.url, self.spec["timeoutSeconds"]) is not None
            self.failures = 0 if is_good else self.failures + 1
            self.has_failed = self.failures >= self.spec["failureThreshold"]
            self.passes = is_good or (self.passes and not self.has_failed)
        return self.passes


class Kubelet:
    def __init__(self, api: ControlPlane) -> None:
        self.api, self.names = api, ""
        self.pods: dict[str, Pod] = {}
        self.has_room = True
        run("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "type", "bridge")
        run("ip", "address", "add", "198.51.100.1/24", "dev", "pods")
        run("ip", "link", "set", "pods", "up")
        Path("hosts").write_text("127.0.0.1 localhost\n")
        run("mount", "--bind", "hosts", "/etc/hosts")
        for node in range(NODES):
            api.change("POST", "/api/v1/nodes", {"metadata": {"name": f"node-{node}"}})
        spawn(self.serve)

    def named(self, pattern: str) -> list[Pod]:
        """The pods that there have been, oldest first."""
        return [it for it in list(self.pods.values()) if re.fullmatch(pattern, it.name)]

    def serve(self) -> None:
        while True:
            for item in self.api.get(f"{CORE}/pods")["items"]:
                metadata = item["metadata"]
                pod = self.pods.get(metadata["uid"])
                if pod is None and self.has_room:
                    pod = self.pods[metadata["uid"]] = Pod(self.api, item, len(self.pods) + 2)
                    spawn(pod.live)
                elif pod and "deletionTimestamp" in metadata:
                    pod.stop(metadata["deletionGracePeriodSeconds"])
                    if pod.has_ended:
                        pod.remove()
            self.publish_names()
            time.sleep(TICK_S)

    def publish_names(self) -> None:
        """As in a cluster, only the endpoints that count as ready have names."""
        names = "127.0.0.1 localhost\n"
        for part in self.api.get(SLICES)["items"]:
            service = part["metadata"]["labels"]["kubernetes.io/service-name"]
            for endpoint in part["endpoints"] or []:
                if endpoint["conditions"]["ready"]:
                    address, host = endpoint["addresses"][0], endpoint.get("hostname")
                    names += f"{address} {service}\n"
                    names += f"{address} {host}.{service}\n" if host else ""
        if names != self.names:
            # In one write, so that no reader finds it empty.
            with open("hosts", "r+") as hosts:
                hosts.write(names.ljust(2048, "\n"))
            self.names = names
