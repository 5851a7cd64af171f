"""Calls fatsqsh as a user does: by its command line, in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from fatsqsh.core.files import remove_tree
from tests.support import artifacts
from tests.support.warm import Command, WarmProcess

BIN = Path(sys.executable).parent
PROGRAM = [str(BIN / "fatsqsh")]
REPOSITORY = Path(__file__).resolve().parents[2]
DATA = REPOSITORY / "tests/data"
PATIENCE = 180  # seconds, after which a test takes any wait for a hang
# A recipe that needs no pip, so it builds in a moment.
QUICK = '[install]\nfinish = ["cat App/note > /note"]\n'
WITH_A_LAYER = QUICK + 'setup = ["echo 1 > /layer"]\n'
NO_CACHE = "--cache-dir=/proc/none"
FALLBACK = ("run", NO_CACHE, "--")  # before the command of a job that has to build
BUILDS_ON_NODE = "building on this node"  # a fallback says this, once for each node
# Under `make coverage`, these have every Python on the host count its branches.
COVERAGE = {name: os.environ[name] for name in os.environ if name.startswith("COVERAGE_")}
_COMMANDS_WITHOUT_JSON = (
    "run",
    "srun",
    "shell",
    "import",
    "hook",
    "key",
    "install-script",
    "completion",
)


def wait_until(condition):
    """Call `condition` until it gives something true, and return that."""
    end = time.monotonic() + PATIENCE
    pause = 0.002
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(pause)
        pause = min(1.3 * pause, 0.05)


def children(pid):
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, file.read_text().split())
    return found


class Call:
    """A command that has been started. Its output can be read at any time.

    After `wait`, the fields of its JSON answer are attributes too: `call.status`, `call.image`.
    """

    def __init__(self, command, env, cwd, output):
        """`output` is the stem of two files. A trial has too many calls to keep those open."""
        self._stdout = output.with_suffix(".out")
        self._stderr = output.with_suffix(".err")
        self.gate = None  # for a paused command, the file whose removal lets it go on
        with open(self._stdout, "xb") as stdout, open(self._stderr, "xb") as stderr:
            if isinstance(command, Command):
                self._under_nsenter = False
                self._in_sandbox = command.sandbox_init is not None
                self.process = WarmProcess(command, env, cwd, self._stdout, self._stderr)
            else:
                self._under_nsenter = self._in_sandbox = command[0] == "nsenter"
                streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
                self.process = subprocess.Popen(command, env=env, cwd=cwd, **streams)

    @property
    def stdout(self):
        return os.fsdecode(self._stdout.read_bytes())

    @property
    def stderr(self):
        return os.fsdecode(self._stderr.read_bytes())

    @property
    def code(self):
        """The exit code, or None while the command runs."""
        return self.process.poll()

    @property
    def json(self):
        return json.loads(self.stdout)

    def __getattr__(self, name):
        problem = f"no {name} in: {self.stdout}{self.stderr}"
        assert self.stdout.startswith("{"), problem
        assert name in self.json, problem
        return self.json[name]

    def __repr__(self):
        return f"<{self.code}: {self.stdout[-1500:]}{self.stderr[-1500:]}>"

    def signal(self, number):
        if not self._in_sandbox:
            os.kill(self.process.pid, number)
            return
        # The process that we started stays outside the PID namespace. The command is its child.
        command = wait_until(lambda: children(self.process.pid))[0]
        os.kill(command, number)
        if self._under_nsenter and number == signal.SIGCONT:
            # nsenter suspends itself when its child is suspended, so it must be woken too.
            wait_until(lambda: ") T " in Path(f"/proc/{self.process.pid}/stat").read_text())
            self.process.send_signal(number)

    def wait_for(self, text):
        """Wait until the command has printed `text`."""
        wait_until(lambda: text in self.stderr + self.stdout or self.code is not None)
        assert text in self.stderr + self.stdout, self
        return self

    def wait(self):
        """Wait for the end. Whatever the test is about, a crash fails it."""
        self.process.wait(PATIENCE)
        assert "Traceback" not in self.stderr, self.stderr
        assert "internal error" not in self.stderr, self.stderr
        return self

    def resume(self):
        """Let a command from `Fat.paused` go on, and wait for its end."""
        self.gate.unlink(missing_ok=True)
        return self.wait()

    def close(self):
        self.process.kill()
        self.process.wait()


class Fat:
    """Runs fatsqsh in a directory with a cache, on a request that is quick to build.

    `fat("lookup", "--strict")` runs a command to its end, and `fat.start(…)` does not wait. Both
    give a `Call`. Keywords in capitals are variables for that one call; None unsets one.

    A command is forked from the warm process. It starts afresh where that could make a difference:
    under a `prefix`, as another `program`, or with a variable that Python reads as it starts.
    """

    def __init__(self, tmp_dir, base):
        self.tmp_dir = tmp_dir
        self.cache = tmp_dir / "cache"
        self.work = tmp_dir / "work"
        self.program = PROGRAM
        self.prefix = []  # words before every command, such as those that change the user
        self.sandbox = None  # in whose namespaces every command runs
        self.builder = None  # for `build` to use in place of containers
        self.calls = []
        self._outputs = Path(tempfile.mkdtemp(prefix="fatsqsh-output-"))
        self.env = {
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin:/usr/sbin",
            "HOME": str(tmp_dir),
            "PIP_NO_INDEX": "1",
            "FATSQSH_BASE": str(base),
            "FATSQSH_CACHE_DIR": str(self.cache),
            "FATSQSH_WORK_DIR": str(self.work),
            "FATSQSH_RUNTIME": os.environ.get("FATSQSH_RUNTIME", ""),
            **COVERAGE,
        }
        self.tarball({"App/note": "one"})
        self.recipe(QUICK)

    def write(self, name, content):
        path = self.tmp_dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = content.encode()
        path.write_bytes(content)
        return path

    def tarball(self, files, name="app.tar.gz"):
        """Set the request's tarball, from its bytes or from a dict of its files."""
        path = self.write(name, artifacts.as_tarball(files))
        self.env["FATSQSH_TARBALL"] = str(path)

    def recipe(self, text):
        """Set the request's recipe. With None, it has none."""
        self.env["FATSQSH_RECIPE"] = ""
        if text:
            self.env["FATSQSH_RECIPE"] = str(self.write("recipe.toml", text))

    def fake(self, program, script):
        """Put a fake of a program first on PATH."""
        self.write(f"fakes/{program}", f"#!/bin/sh\n{script}\n").chmod(0o755)
        self.env["PATH"] = f"{self.tmp_dir}/fakes:{self.env['PATH']}"

    def fail_while_mounting(self, fault):
        """Fail a system call, as strace words it, of the program that mounts an overlay."""
        self.env["FATSQSH_RUNTIME"] = "bwrap"
        unshare = shutil.which("unshare")
        traced = f'exec strace -o /dev/null -e inject={fault} {unshare} "$@"'
        self.fake("unshare", f'case "$*" in *mount_stack*) {traced};; esac\nexec {unshare} "$@"')

    def spawn(self, *command, prefix=(), **env):
        """Start any program, with the request's variables."""
        words = [*self.prefix, *prefix, *map(str, command)]
        if self.sandbox:
            words = [*self.sandbox.enter, f"--wdns={self.tmp_dir}", *words]
        return self._call(words, env)

    def start(self, command, *words, **options):
        """Start a command, with JSON output if it has that. `faults` is a plan for faults.py."""
        if command not in _COMMANDS_WITHOUT_JSON and "--format" not in words:
            words = ("--format", "json", *words)
        return self._start_fatsqsh([command, *words], **options)

    def _start_fatsqsh(self, words, faults=None, prefix=(), **env):
        is_for_python = any(name.startswith("PYTHON") for name in self.env | env)
        if self.program == PROGRAM and not (self.prefix or prefix or is_for_python):
            init = self.sandbox and self.sandbox.init
            argv = [*PROGRAM, *map(str, words)]
            return self._call(Command(argv, faults, self.builder, init), env)
        program = self.program
        if faults:
            program = [sys.executable, Path(__file__).with_name("faults.py"), json.dumps(faults)]
        return self.spawn(*program, *words, prefix=prefix, **env)

    def _call(self, command, env):
        variables = {
            name: str(value) for name, value in (self.env | env).items() if value is not None
        }
        call = Call(command, variables, self.tmp_dir, self._outputs / str(len(self.calls)))
        self.calls.append(call)
        return call

    def __call__(self, command, *words, **options):
        return self.start(command, *words, **options).wait()

    def paused(self, at, command, *words, faults=None, **env):
        """Start a command, and return once it pauses before the system call that `at` matches."""
        gate = self.tmp_dir / f"gate-{len(self.calls)}"
        plan = {"at": at, "do": "pause", "gate": str(gate), **(faults or {})}
        call = self.start(command, *words, faults=plan, **env)
        wait_until(lambda: gate.exists() or call.code is not None)
        call.gate = gate
        return call

    def calls_on_cache(self, command, *words, reads=False, **env):
        """Run a command, and return a line for each call that faults.py could strike."""
        trace = self.write("trace", "")
        call = self(command, *words, faults={"trace": str(trace), "reads": reads}, **env)
        assert call.code == 0, call
        return trace.read_text().splitlines()

    def text(self, *words, **env):
        """Run fatsqsh with exactly these words, and so with its output for people."""
        return self._start_fatsqsh(words, **env).wait()

    def shell(self, script, shell="bash", **env):
        return self.spawn(shell, "-c", script, **env).wait()

    def built(self, *words, **options):
        """Run `build`, which must make a new image."""
        answer = self("build", *words, **options)
        assert answer.status == "built", answer.stderr
        return answer

    def fallback(self, cause, *words, **options):
        """Run `build`, which must fall back for this cause and say why."""
        answer = self("build", *words, **options)
        assert answer.code == 0, answer
        assert answer.status == "fallback", answer
        assert answer.skip_install is False, answer
        assert answer.cause == cause, answer
        assert answer.reason in answer.stderr, answer
        return answer

    def manifest(self, answer):
        return json.loads(Path(answer.image).with_suffix(".json").read_text())

    def reused(self, answer):
        """For each step that has a layer, whether the build found that in the cache."""
        return {layer["step"]: layer["reused"] for layer in self.manifest(answer)["layers"]}

    def files(self):
        """The cache's files, apart from its statistics and the manifests that outlive images."""
        paths = [
            path.relative_to(self.cache) for path in self.cache.rglob("*") if not path.is_dir()
        ]
        return sorted(str(path) for path in paths if path.parts[0] not in ("stats", "manifests"))

    def age(self, days, pattern="*"):
        """Date the cache's files back."""
        then = time.time() - days * 86400
        for path in self.cache.rglob(pattern):
            os.utime(path, (then, then), follow_symlinks=False)

    def close(self):
        for call in self.calls:
            call.close()
        remove_tree(self._outputs)
