"""The steps of a recipe. A build and a job that fell back run these same methods."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any, Container
from urllib.parse import unquote

from fatsqsh.guest.common import (
    BAKED_SOURCE,
    HOME_IN_IMAGE,
    HOST_MOUNT_DIR,
    STEP_PREFIX,
    is_hidden,
)
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.packages import compile_bytecode, forget_queries, records
from fatsqsh.guest.plan import Plan
from fatsqsh.guest.variables import installer_environment, uv_environment


class Installer:
    def __init__(
        self, recipe: dict[str, Any], plan: Plan, tree: Path, scratch: Path, passed: dict[str, str]
    ) -> None:
        self.recipe, self.plan, self.tree, self.scratch = recipe, plan, tree, scratch
        self.env = installer_environment(passed, scratch)
        self.source_dir = Path(recipe["source-dir"])
        self.top = tree  # becomes source_dir once the tree is there
        self.workers = len(os.sched_getaffinity(0))
        self.step = ""

    def perform(self, steps: list[str]) -> None:
        os.umask(0o022)
        for self.step in steps:
            print(STEP_PREFIX + self.step, flush=True)
            getattr(self, self.step)()

    def setup(self) -> None:
        self.shell(self.recipe["setup"], Path("/"))

    def source(self) -> None:
        """Put the tarball in place. Wheels are large and go again, so they are only linked."""
        copy_tree(
            self.tree,
            self.source_dir,
            linked={str(self.tree / wheel) for wheel in self.plan.wheels},
        )
        self.top = self.source_dir

    def requirements(self) -> None:
        files = [self.top / file for file in self.plan.requirement_files]
        listed = (
            [self.write("packages.txt", "\n".join(self.plan.packages))]
            if self.plan.packages
            else []
        )
        # One --hash makes pip demand hashes for everything in the same call.
        hashed = any("--hash" in line for line in self.plan.lines)
        for group in [files, listed] if hashed else [files + listed]:
            if group:
                arguments = [word for file in group for word in ("-r", str(file))]
                self.install(arguments, self.top / self.plan.directory, self.find_uv(fetch=True))

    def wheels(self) -> None:
        # pip records where a wheel came from, so a build and a job use the same path.
        shelf = Path(HOME_IN_IMAGE, "wheels")
        shutil.rmtree(shelf, ignore_errors=True)
        shelf.mkdir(parents=True)
        for wheel in self.plan.wheels:
            link = shelf / os.path.basename(unquote(wheel))
            if not link.exists():
                link.symlink_to(self.tree / wheel)
        paths = sorted(str(path) for path in shelf.iterdir())
        self.install(
            ["--force-reinstall", "--no-deps", *paths], Path("/"), self.find_uv(fetch=False)
        )
        shutil.rmtree(shelf)
        for wheel in self.plan.wheels:
            path = self.source_dir / wheel
            before = path.parent.stat()
            path.unlink(missing_ok=True)
            os.utime(path.parent, ns=(before.st_atime_ns, before.st_mtime_ns))

    def finish(self) -> None:
        self.shell(self.recipe["finish"], self.source_dir)

    def check(self) -> None:
        self.shell(self.recipe["check"], self.source_dir)

    def keep_source(self) -> None:
        """Keep a source tree that lies under /tmp where the next container can see it."""
        shutil.rmtree(BAKED_SOURCE, ignore_errors=True)
        if is_hidden(str(self.source_dir)):
            copy_tree(self.source_dir, Path(BAKED_SOURCE))

    def shell(self, commands: list[str], directory: Path) -> None:
        for command in commands:  # through a file, since arguments are public
            self.run(
                ["sh", "-e", str(self.write("command.sh", command))],
                directory,
                self.env,
                f"`{command}`",
            )

    def install(self, arguments: list[str], directory: Path, uv: str | None) -> None:
        before = records(self.env)
        if uv:
            command = [
                uv,
                "pip",
                "install",
                "--python",
                shutil.which("python3", path=self.env["PATH"]) or "python3",
            ]
            if self.env.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on"):
                command.append("--no-index")
            self.run(command + arguments, directory, uv_environment(self.env), "uv")
        else:
            self.run(
                ["python3", "-m", "pip", "install", "--no-compile", *arguments],
                directory,
                self.env,
                "pip",
            )
        changed = records(self.env) - before
        forget_queries(changed)
        compile_bytecode(changed, self.env, self.workers)

    def find_uv(self, fetch: bool) -> str | None:
        """The image's uv, else the host's, else one from the index. It is not worth fetching for the wheels alone."""
        if self.recipe["installer"] != "uv":
            return None
        fetched = self.scratch / "uv"
        for candidate in (
            shutil.which("uv", path=self.env["PATH"]),
            HOST_MOUNT_DIR + "/uv",
            str(fetched / "bin/uv"),
        ):
            if candidate and not subprocess.call(
                ["sh", "-c", '"$0" --version >/dev/null 2>&1', candidate]
            ):
                return candidate
        if not fetch:
            return None
        self.run(
            ["python3", "-m", "pip", "install", "--target", str(fetched), "uv"],
            Path("/"),
            self.env,
            "getting uv",
        )
        return str(fetched / "bin/uv")

    def run(self, command: list[str], directory: Path, env: dict[str, str], what: str) -> None:
        status = subprocess.call(command, cwd=directory, env=env, stdin=subprocess.DEVNULL)
        if status < 0 or status in (129, 130, 137, 143):
            raise InstallError(
                Cause.SIGNAL, f"step {self.step}: {what} was killed by signal {abs(status) % 128}"
            )
        if status:
            raise InstallError(
                Cause.RECIPE, f"step {self.step}: {what} failed with status {status}"
            )

    def write(self, name: str, text: str) -> Path:
        (self.scratch / name).write_text(text + "\n", "utf-8")
        return self.scratch / name


def steps_for(recipe: dict[str, Any], plan: Plan, *steps: str) -> list[str]:
    """Those of `steps` that have anything to do."""
    work = dict(
        recipe,
        source=True,
        requirements=plan.requirement_files or plan.packages,
        wheels=plan.wheels,
    )
    return [step for step in steps if work[step]]


def copy_tree(source: Path, target: Path, linked: Container[str] = ()) -> None:
    """Merge `source` into `target`. Unlike shutil.copytree, it replaces what is there and follows no link in it."""
    target.mkdir(parents=True, exist_ok=True)
    for entry in os.scandir(source):
        if entry.path.startswith(HOST_MOUNT_DIR) and str(source) == "/tmp":
            continue
        path, is_directory = target / entry.name, entry.is_dir(follow_symlinks=False)
        if os.path.lexists(path):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            elif not is_directory:
                shutil.rmtree(path)
        if entry.path in linked:
            os.symlink(entry.path, path)
        elif is_directory:
            copy_tree(Path(entry.path), path, linked)
            shutil.copystat(entry.path, path)
        elif entry.is_symlink() or entry.is_file():
            shutil.copy2(entry.path, path, follow_symlinks=False)
