"""Calls fatsqsh as a user does: as a program."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.support import artifacts

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).resolve().parents[2]
PATIENCE = 180
# It needs no pip, so it builds in a moment.
QUICK = '[install]\nfinish = ["cat App/note > /note"]\n'


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.02)
    return value


def children(pid):
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, file.read_text().split())
    return found


class Call:
    """A running command. After `wait`, the fields of its JSON answer are attributes too."""

    def __init__(self, command, env, cwd, forks):
        self._streams = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        out, err = self._streams
        self.process = subprocess.Popen(
            command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        self._forks = forks

    def _text(self, index):
        return os.pread(self._streams[index].fileno(), 1 << 26, 0).decode(errors="surrogateescape")

    stdout = property(lambda self: self._text(0))
    stderr = property(lambda self: self._text(1))
    code = property(lambda self: self.process.poll())
    json = property(lambda self: json.loads(self.stdout))

    def __getattr__(self, name):
        assert self.stdout.startswith("{") and name in self.json, (
            f"no {name} in: {self.stdout}{self.stderr}"
        )
        return self.json[name]

    def __repr__(self):
        return f"<{self.code}: {self.stdout[-1500:]}{self.stderr[-1500:]}>"

    def signal(self, number):
        # nsenter stays outside the PID namespace, and the command is its child.
        pid = wait_until(lambda: children(self.process.pid))[0] if self._forks else self.process.pid
        os.kill(pid, number)
        if self._forks and number == signal.SIGCONT:
            wait_until(lambda: ") T " in Path(f"/proc/{self.process.pid}/stat").read_text())
            self.process.send_signal(number)  # it has stopped with its child

    def wait_for(self, text):
        wait_until(lambda: text in self.stderr + self.stdout or self.code is not None)
        assert text in self.stderr + self.stdout, self
        return self

    def wait(self):
        self.process.wait(PATIENCE)
        assert "Traceback" not in self.stderr and "internal error" not in self.stderr, self.stderr
        return self


class Fat:
    """A directory with a cache, and a request that is quick to build."""

    def __init__(self, tmp_dir, base):
        self.tmp_dir, self.cache, self.work = tmp_dir, tmp_dir / "cache", tmp_dir / "work"
        self.program, self.prefix, self.calls = [str(BIN / "fatsqsh")], [], []
        self.env = {
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin:/usr/sbin",
            "HOME": str(tmp_dir),
            "PIP_NO_INDEX": "1",
            "FATSQSH_BASE": str(base),
            "FATSQSH_CACHE_DIR": str(self.cache),
            "FATSQSH_WORK_DIR": str(self.work),
            "FATSQSH_RUNTIME": os.environ.get("FATSQSH_RUNTIME", ""),
        }
        self.tarball({"App/note": "one"})
        self.recipe(QUICK)

    def write(self, name, content):
        path = self.tmp_dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def tarball(self, files, name="app.tar.gz"):
        data = files if isinstance(files, bytes) else artifacts.tarball(files)
        self.env["FATSQSH_TARBALL"] = str(self.write(name, data))

    def recipe(self, text):
        self.env["FATSQSH_RECIPE"] = str(self.write("recipe.toml", text)) if text else ""

    def fake(self, program, script):
        """Put a fake of a program first on PATH."""
        self.write(f"fakes/{program}", f"#!/bin/sh\n{script}\n").chmod(0o755)
        self.env["PATH"] = f"{self.tmp_dir}/fakes:{self.env['PATH']}"

    def spawn(self, *command, prefix=(), **env):
        variables = {
            name: str(value) for name, value in (self.env | env).items() if value is not None
        }
        words = [*self.prefix, *prefix, *map(str, command)]
        self.calls.append(Call(words, variables, self.tmp_dir, forks=words[0] == "nsenter"))
        return self.calls[-1]

    def start(self, command, *words, faults=None, **env):
        """`faults` is a plan for tests/support/faulty.py. What has a JSON format is asked for it."""
        program = (
            [sys.executable, Path(__file__).with_name("faulty.py"), json.dumps(faults)]
            if faults
            else self.program
        )
        plain = (
            command in ("run", "srun", "key", "install-script", "completion") or "--format" in words
        )
        return self.spawn(
            *program, command, *([] if plain else ["--format", "json"]), *words, **env
        )

    def __call__(self, command, *words, **options):
        return self.start(command, *words, **options).wait()

    def paused(self, at, command, *words, faults=None, **env):
        """Start a command, and return once it stands before the call that `at` matches."""
        gate = self.tmp_dir / f"gate-{len(self.calls)}"
        plan = {"at": at, "do": "pause", "gate": str(gate), **(faults or {})}
        call = self.start(command, *words, faults=plan, **env)
        wait_until(lambda: gate.exists() or call.code is not None)
        call.resume = lambda: gate.unlink(missing_ok=True) or call.wait()
        return call

    def text(self, *words, **env):
        return self.spawn(*self.program, *words, **env).wait()

    def shell(self, script, shell="bash", **env):
        return self.spawn(shell, "-c", script, **env).wait()

    def built(self, *words, **options):
        answer = self("build", *words, **options)
        assert answer.status == "built", answer.stderr
        return answer

    def fallback(self, cause, *words, **options):
        answer = self("build", *words, **options)
        assert (answer.code, answer.status, answer.skip_install) == (0, "fallback", False), answer
        assert answer.cause == cause and answer.reason in answer.stderr, answer
        return answer

    def manifest(self, answer):
        return json.loads(Path(answer.image).with_suffix(".json").read_text())

    def files(self):
        """The cache's files, apart from its statistics."""
        paths = [
            path.relative_to(self.cache) for path in self.cache.rglob("*") if not path.is_dir()
        ]
        return sorted(str(path) for path in paths if path.parts[0] != "stats")

    def age(self, days, pattern="*"):
        then = time.time() - days * 86400
        for path in self.cache.rglob(pattern):
            os.utime(path, (then, then), follow_symlinks=False)

    def close(self):
        for call in self.calls:
            call.process.kill()
            call.process.wait()
            for stream in call._streams:
                stream.close()
