"""buildah, as root and with its own storage, for the benchmark and the tests to compare with."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fatsqsh.container.image_config import DEFAULT_PATH
from fatsqsh.core.files import remove_tree
from scripts.debian import BUILD

PROGRAM = shutil.which("buildah", path=BUILD / "buildah/bin") or shutil.which("buildah")
_FOR_RUN = ["--isolation=chroot", "--network=host"]
_FOR_RUN += ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]


class Buildah:
    def __init__(self, directory: Path, driver: str = "vfs") -> None:
        self._directory = directory
        self._policy = directory / "policy.json"
        self._policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        storage = [f"--root={directory}/storage", f"--runroot={directory}/run"]
        self._program = [PROGRAM or "buildah", *storage, f"--storage-driver={driver}"]

    def __call__(self, command: str, *words: str | Path) -> str:
        if command in ("from", "commit", "build"):
            words = (f"--signature-policy={self._policy}", *words)
        # It insists on netavark, although it uses the host's network.
        env = {**os.environ, "CONTAINERS_HELPER_BINARY_DIR": str(BUILD / "buildah/lib/podman")}
        done = subprocess.run(
            [*self._program, command, *words], env=env, capture_output=True, text=True, umask=0o022
        )
        if done.returncode:
            sys.exit(f"buildah {command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return done.stdout.strip()

    def add_image(self, name: str, squashfs: Path) -> None:
        root = self._directory / "unpacked"
        subprocess.run(["unsquashfs", "-quiet", "-no-progress", "-d", root, squashfs], check=True)
        container = self("from", "scratch")
        self("copy", "--quiet", container, root, "/")
        self("config", f"--env=PATH={DEFAULT_PATH}", container)
        self("commit", "--rm", "--format=docker", container, name)
        remove_tree(root)

    def build(self, context: Path, name: str, *options: str) -> None:
        self("build", *_FOR_RUN, "--format=docker", "--pull=never", "-t", name, *options, context)

    @contextmanager
    def mounted(self, image: str) -> Iterator[Path]:
        container = self("from", "--pull=never", image)
        try:
            yield Path(self("mount", container))
        finally:
            self("rm", container)
