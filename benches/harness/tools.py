"""Finding, building and installing the programs that the cases need."""

import argparse
import ctypes.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from .processes import Skip

BENCHES = Path(__file__).resolve().parent.parent
ROOT = BENCHES.parent
PEERS = BENCHES / "peers"

APT_INSTALL = ["apt-get", "install", "-y", "--no-install-recommends"]
DEBIAN_PACKAGES = {
    "ucx_perftest": "ucx-utils",
    "sockperf": "sockperf",
    "redis-server": "redis-server",
    "etcd": "etcd-server",
}
TORCH_PACKAGES = [
    "torch==2.14.*",
    "numpy",
    "matplotlib",
    "pyre-extensions",
    "tensordict",
    "torchmetrics",
    "tqdm",
]
# Their own requirements would replace the PyTorch above.
FBGEMM_PACKAGES = ["--no-deps", "fbgemm-gpu-cpu==1.9.*", "torchrec==1.9.*"]
MXNET_PACKAGES = ["mxnet==1.9.1", "numpy<1.24"]


def call(*command: object) -> None:
    words = [str(word) for word in command]
    print("+", " ".join(words), file=sys.stderr)
    try:
        subprocess.run(words, cwd=ROOT, check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Skip(f"`{' '.join(words)}` failed") from error


class Installer:
    """Each method returns a tool's path, and builds or installs the tool if it has to."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.cache: Path = options.cache
        self.cache.mkdir(parents=True, exist_ok=True)

    def built(self, package: str, program: str) -> Path:
        profile, folder = ("dev", "debug") if self.options.quick else ("release", "release")
        call("cargo", "build", "--profile", profile, "-p", package, "--bin", program)
        return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / folder / program

    def package(self) -> Path:
        if self.options.package:
            return self.options.package
        call(
            ROOT / "scripts/test-python", "--build", *([] if self.options.quick else ["--release"])
        )
        return ROOT / "python"

    def compiled(self, name: str, *more: str) -> Path:
        # Always anew: it takes a second, and the code is for this very processor.
        flags = ["-O3", "-march=native", "-fno-math-errno", "-Wall", "-Wextra", "-pthread"]
        program = self.cache / name
        call(os.environ.get("CC", "cc"), *flags, PEERS / f"{name}.c", "-o", program, "-lm", *more)
        return program

    def rocksdb_table(self) -> Path:
        if not ctypes.util.find_library("rocksdb"):
            if os.geteuid() != 0:
                raise Skip("RocksDB is missing: install the package librocksdb-dev")
            call(*APT_INSTALL, "librocksdb-dev")
        return self.compiled("rocksdb_table", "-shared", "-fPIC", "-fopenmp", "-lrocksdb")

    def data(self) -> Path:
        if self.options.data is None:
            raise Skip("the real samples are not part of the repository: give --data")
        return self.options.data

    def iceoryx2(self) -> Path:
        manifest, target = PEERS / "iceoryx2/Cargo.toml", self.cache / "iceoryx2"
        program, source = target / "release/iceoryx2-ping", manifest.parent / "src/main.rs"
        # Comparing the text keeps a build valid for another checkout.
        recipe, built = manifest.read_text() + source.read_text(), target / "recipe"
        if not (program.exists() and built.exists() and built.read_text() == recipe):
            call("cargo", "build", "--release", "--manifest-path", manifest, "--target-dir", target)
            built.write_text(recipe)
        return program

    def venv(self, name: str, *installs: list[str]) -> Path:
        folder = self.cache / name
        installed = folder / "installed"
        if not (installed.exists() and installed.read_text() == repr(installs)):
            call(sys.executable, "-m", "venv", folder)
            for packages in installs:
                call(folder / "bin/pip", "install", "--quiet", "--no-compile", *packages)
            installed.write_text(repr(installs))
        return folder / "bin/python"

    def debian(self, program: str) -> Path:
        package = DEBIAN_PACKAGES[program]
        if not shutil.which(program) and os.geteuid() == 0:
            call(*APT_INSTALL, package)
        if path := shutil.which(program):
            return Path(path)
        raise Skip(f"{program} is missing: install the package {package}")

    def find(self, names: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The paths of those that are to be had, and the reasons for the others."""
        options = self.options
        recipes: dict[str, Callable[[], Path]] = {
            "sparsewire": lambda: (
                options.sparsewire or self.built("sparsewire-server", "sparsewire")
            ),
            "ctr": lambda: options.ctr or self.built("sparsewire-examples", "ctr"),
            "data": self.data,
            "disk": lambda: options.disk or self.cache,
            "rocksdb_table": self.rocksdb_table,
            "package": self.package,
            "floors": lambda: self.compiled("floors"),
            "redis_client": lambda: self.compiled("redis_client"),
            "iceoryx2": self.iceoryx2,
            "python": lambda: options.python or self.venv("torch", TORCH_PACKAGES, FBGEMM_PACKAGES),
            "mxnet": lambda: options.mxnet_python or self.venv("mxnet", MXNET_PACKAGES),
        }
        paths, missing = {}, {}
        for name in sorted(names):
            try:
                path = recipes[name]() if name in recipes else self.debian(name)
                if not path.exists():
                    raise Skip(f"{path} does not exist")
                paths[name] = str(path)
            except Skip as reason:
                missing[name] = str(reason)
        return paths, missing
