"""A real kube-apiserver and the real controllers, on loopback, with their files in this folder."""

import json
import os
import secrets
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

URL = "https://127.0.0.1:6443"
CERTIFICATE = "certificates/apiserver.crt"
CORE = "/api/v1/namespaces/default"
PATIENCE_S = 120


def run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)}: {done.stdout}{done.stderr}")
    return done.stdout


def eventually(what: str, condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.2)


def start(command: str) -> None:
    words = command.split()
    with open(f"{words[0]}.log", "w") as log:
        subprocess.Popen(words, stdout=log, stderr=log)


class ControlPlane:
    def __init__(self) -> None:
        self.token = secrets.token_hex(16)
        Path("tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", "sign.key")
        start("etcd --data-dir=control-plane --heartbeat-interval=20 --election-timeout=200")
        start(
            """kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates
            --bind-address=127.0.0.1 --advertise-address=198.51.100.1
            --endpoint-reconciler-type=none --service-cluster-ip-range=203.0.113.0/24
            --token-auth-file=tokens.csv --service-account-issuer=https://127.0.0.1
            --service-account-key-file=sign.key --service-account-signing-key-file=sign.key"""
        )
        eventually("kube-apiserver", self.is_ready)
        cluster = {"server": URL, "certificate-authority": os.path.abspath(CERTIFICATE)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "trial", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "trial", "context": {"cluster": "trial", "user": "admin"}}],
            "current-context": "trial",
        }
        Path("kubeconfig").write_text(json.dumps(config))
        os.environ["KUBECONFIG"] = os.path.abspath("kubeconfig")
        start(
            """kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0
            --controllers=statefulset,job,disruption,endpointslice,serviceaccount"""
        )

    def is_ready(self) -> bool:
        try:
            self.tls = ssl.create_default_context(cafile=CERTIFICATE)
            return self.call("GET", "/readyz")[0] == 200 and self.call("GET", CORE)[0] == 200
        except OSError:
            return False

    def call(self, method: str, path: str, body: Any = None) -> tuple[int, str]:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(URL + path, data, headers, method=method)
        try:
            with urllib.request.urlopen(request, context=self.tls, timeout=PATIENCE_S) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def get(self, path: str) -> Any:
        status, text = self.call("GET", path)
        assert status == 200, text
        return json.loads(text)

    def change(self, method: str, path: str, body: Any) -> None:
        """Changes an object, unless it has gone or been replaced."""
        status, text = self.call(method, path, body)
        assert status < 300 or status in (404, 409) or "metadata.uid" in text, text
