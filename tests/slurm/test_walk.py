"""A seeded walk through what users change, asked for in every way that starts a job.

After each move the job must see what a build from nothing gives, or fail loudly.
"""

import os
import random
import shutil
from pathlib import Path

import pytest

from tests.support import real
from tests.support.artifacts import PACKAGES, changed_base, wheel
from tests.support.checkouts import Checkout
from tests.support.cluster import PYXIS
from tests.support.damage import flip_a_byte
from tests.support.driver import BIN
from tests.support.node_cache import trees, wait_for_unpackers

RECIPE = """[install]
installer = "{installer}"
wheels = ["*.whl"]
env = {{ FLAVOUR = "{flavour}" }}
pass-env = ["ARCH_LIST"]
packages = {packages}
finish = ["test ! -e broken", "echo $FLAVOUR $ARCH_LIST >/flavour", "python3 oddities.py"]
"""
DOCKERFILE = """FROM base AS upstream
ADD {upstream} /upstream.whl
RUN python3 -m zipfile -e /upstream.whl /unpacked
FROM base
COPY requirements.txt /
RUN python3 -m pip install --break-system-packages framework -r /requirements.txt
COPY --from=upstream /unpacked /{packages}
RUN --mount=source={wheel},target=/app.whl python3 -m zipfile -e /app.whl /{packages}
WORKDIR /opt/src
COPY . .
ARG ARCH_LIST
ENV FLAVOUR={flavour}
RUN test ! -e broken && echo $FLAVOUR $ARCH_LIST >/flavour && python3 oddities.py
"""
# What a tree on a node could show otherwise than a mount: whiteouts, modes, links and times.
ODDITIES = """
import os, shutil
shutil.rmtree("/usr/lib/ssl")
os.remove("/usr/bin/chmod")
os.makedirs("/usr/lib/ssl/shut")
os.chdir("/usr/lib/ssl")
open("program", "w").write("text")
os.link("program", "shut/hard link")
os.symlink("../nowhere", "link")
os.chmod("program", 0o551)
os.chmod("shut", 0o750)
for name in ("program", "link", "shut"):
    os.utime(name, (1e9, 1e9), follow_symlinks=False)
"""
SETUP = """
import setuptools
setuptools.setup(name="library", py_modules=[], install_requires=open("pins").read().split())
"""
LOOK = """
import glob, importlib.metadata, os, app, framework, upstream
print(os.environ["BASE"], open("/flavour").read(), open("/opt/src/note").read())
print(app.MARK, framework.MARK, upstream.MARK)
print(sorted(glob.glob("/opt/src/shape*") + glob.glob("/opt/src/shape/*")))
print(sorted((one.name, one.version) for one in importlib.metadata.distributions()))
print(os.path.lexists("/usr/bin/chmod"), os.readlink("/usr/lib/ssl/link"))
for path in sorted(glob.glob("/usr/lib/ssl/*") + glob.glob("/usr/lib/ssl/*/*")):
    status = os.lstat(path)
    print(path, oct(status.st_mode), status.st_mtime, os.path.isfile(path) and status.st_nlink)
"""
COMMAND = ["--", "python3", "-c", LOOK]
REQUIREMENTS = ["right==1.0", "right==2.0", "right==1.0\nextra", ""]
_OF_EVERY_WALK = ["source", "wheel", "requirement", "variable", "passed_variable", "index"]
# For each source. A change that does not depend on the source is not in all of them.
CHANGES = {
    "tarball": [*_OF_EVERY_WALK, "upstream", "breakage", "tag", "base"],
    "checkout": [*_OF_EVERY_WALK, "upstream", "file_of_setup_py"],
    "context": [*_OF_EVERY_WALK, "upstream", "breakage", "tag"],
}
MISHAPS = ["damage", "purge", "cleaner"]
WAYS = [
    "run",
    "srun --launcher=enroot",
    "enter",
    *(["srun --launcher=pyxis", "srun --launcher=hook"] if PYXIS else []),
]


class Walk:
    def __init__(self, fat, web, push, seed, source, installer):
        self.fat = fat
        self.web = web
        self.push = push
        self.chance = random.Random(seed)
        self.installer = installer
        self.tag = f"walk-{seed}:latest"
        self.slim = fat.env["FATSQSH_BASE"]
        self.count = 0  # of the moves, which gives each change a value of its own
        # Enough files and bytes for commits and snapshots to be stored as differences.
        self.files = {f"many/{number}": f"{number:2000}" for number in range(200)}
        self.files |= {"note": "first", "shapes": "", "oddities.py": ODDITIES}
        self.checkout = None
        if source != "tarball":
            self.checkout = Checkout(fat, self.files).use()
        if source == "checkout":
            self.add_library()
        self.lines = None
        self.pushed = None  # the tag's full name
        self.fresh_base = None  # the same base, under a name that has never meant another
        for move in (self.upstream, self.requirement, self.wheel, self.variable, self.base):
            move()
        self.passed_variable()
        self.index()

    def add_library(self):
        """A project whose dependencies only its setup.py can tell."""
        real.base("dpkg")  # which downloads the wheels
        for path in real.WHEELS.glob("setuptools-*"):
            self.web.put(path.name, path.read_bytes())
        for version in ("1.0", "2.0"):
            self.web.put(*wheel("pinned", version))
        system = '[build-system]\nrequires = ["setuptools"]\n'
        self.commit({"library/setup.py": SETUP, "library/pyproject.toml": system})
        self.file_of_setup_py()

    def file_of_setup_py(self):
        pin = other_than(self.files.get("library/pins"), "pinned==1.0", "pinned==2.0")
        self.commit({"library/pins": pin})

    def commit(self, files):
        """The tarball keeps its URL. A file that is None goes."""
        self.files |= files
        for name in [name for name in files if files[name] is None]:
            del self.files[name]
            if self.checkout:
                (self.checkout.path / name).unlink()
        if self.checkout:
            self.checkout.write(self.files)
        else:
            self.web.put("note.tar.gz", self.files)

    def source(self):
        """One path goes, comes back, and is a file or a directory in turn."""
        before = [name for name in ("shape", "shape/file") if name in self.files]
        after = self.chance.choice([one for one in ("shape", "shape/file") if one not in before])
        self.commit(dict.fromkeys(before))
        if self.checkout:
            shutil.rmtree(self.checkout.path / "shape", ignore_errors=True)
        self.commit({"note": f"note {self.count}"})
        if self.chance.random() < 0.7:
            self.commit({after: "same"})

    def wheel(self):
        self.commit(dict([wheel("app", code=f"MARK = {self.count}")]))

    def requirement(self):
        self.lines = self.chance.choice([one for one in REQUIREMENTS if one != self.lines])
        self.commit({"requirements.txt": f"left\n{self.lines}\n{self.upstream_line()}"})

    def upstream_line(self):
        return f"upstream @ {self.upstream_url}"

    def upstream(self):
        self.upstream_url = self.web.put(*wheel("upstream", code=f"MARK = {self.count}"))

    def tag_moves(self):
        """The tag is pushed again, right after an image was built on it."""
        if self.fat.env["FATSQSH_BASE"] != self.pushed:
            self.fat.env["FATSQSH_BASE"] = self.push(self.tag, "earlier")
            self.fat("build")
        self.pushed = self.fat.env["FATSQSH_BASE"] = self.push(self.tag, self.count)
        self.fresh_base = self.local_base("fresh.sqsh")

    def base(self):
        self.fresh_base = self.fat.env["FATSQSH_BASE"] = self.local_base("local.sqsh")

    def local_base(self, name):
        script = f"echo BASE={self.count} >etc/environment"
        image = changed_base(self.slim, self.fat.tmp_dir / "new.sqsh", script)
        return image.rename(self.fat.tmp_dir / name)

    def variable(self):
        packages = ["framework", "./library"] if self.checkout else ["framework"]
        recipe = RECIPE.format(installer=self.installer, flavour=self.count, packages=packages)
        self.fat.recipe(recipe)

    def passed_variable(self):
        self.fat.env["ARCH_LIST"] = other_than(self.fat.env.get("ARCH_LIST"), "8.0", "9.0")

    def index(self):
        """Each index has its own build of one version."""
        directory = self.fat.tmp_dir / f"index-{self.count}"
        name, data = wheel("framework", code=f"MARK = {self.count}")
        self.fat.write(directory / "framework" / name, data)
        self.fat.write(directory / "framework/index.html", f'<a href="{name}">{name}</a>')
        self.fat.env["PIP_EXTRA_INDEX_URL"] = directory.as_uri()

    def breakage(self):
        self.commit({"broken": ""})

    def damage(self):
        """Within a fat image or a base, only `verify --deep` finds a changed byte."""
        victim = self.recent_file(".sqsh", ".tar")
        if victim.parent.name in ("deps", "stacks", "sources") and self.chance.random() < 0.7:
            flip_a_byte(victim)
        else:
            os.truncate(victim, victim.stat().st_size // 2)
        return victim

    def purge(self):
        victim = self.recent_file(".sqsh", ".tar", ".json")
        victim.unlink()
        return victim

    def cleaner(self):
        """Each tree on the node loses the files that the job looks at."""
        node_cache = self.fat.env["FATSQSH_NODE_CACHE"]
        wait_for_unpackers(node_cache)
        for tree in trees(node_cache):
            for name in ("flavour", "usr/bin/python3", "usr/lib/ssl/program"):
                (tree / "files" / name).unlink(missing_ok=True)

    def recent_file(self, *suffixes):
        paths = [self.fat.cache / name for name in self.fat.files() if name.endswith(suffixes)]
        return self.chance.choice(sorted(paths, key=os.path.getmtime)[-4:])

    def move(self, name):
        self.count += 1
        if "broken" in self.files:
            self.commit({"broken": None})
        print("move", self.count, name, getattr(self, name.replace("tag", "tag_moves"))())

    def from_nothing(self):
        """What the job prints, or None if it cannot be built."""
        cache = self.fat.tmp_dir / "fresh"
        options = ["--layered", "--strict", f"--cache-dir={cache}", f"--base={self.fresh_base}"]
        job = self.fat("run", *options, *COMMAND, FATSQSH_NODE_CACHE=None)
        shutil.rmtree(cache)
        assert (job.code != 0) == ("broken" in self.files), job
        return job.stdout or None

    def ask(self, way, kind):
        print("ask", way, kind)
        if way != "enter":
            return self.fat(*way.split(), kind, *COMMAND)
        self.fat("build", kind)
        return self.fat.spawn("srun", "fatsqsh", "enter", *COMMAND).wait()


class DockerfileWalk(Walk):
    """The same moves, where the checkout is the context of a Dockerfile."""

    def upstream_line(self):
        return ""  # a RUN does not follow a URL, so ADD has it

    def variable(self):
        names = {"upstream": self.upstream_url, "wheel": wheel("app")[0], "packages": PACKAGES}
        text = DOCKERFILE.format(flavour=self.count, **names)
        self.commit({"Dockerfile": text, ".dockerignore": ".git"})
        self.fat.env["FATSQSH_DOCKERFILE"] = self.checkout.path / "Dockerfile"
        self.fat.env["FATSQSH_BUILD_ARG"] = "ARCH_LIST"
        self.fat.recipe(None)


def other_than(current, first, second):
    return second if current == first else first


def shuffled_rounds(choices, chance):
    """Each comes once before any comes again."""
    while True:
        yield from chance.sample(choices, len(choices))


@pytest.mark.parametrize(
    "seed, source, installer", [(2, "tarball", "pip"), (3, "checkout", "uv"), (4, "context", "pip")]
)
@pytest.mark.stress
def test_a_job_sees_what_a_build_from_nothing_gives(
    fat, web, push, hook, node_cache, seed, source, installer
):
    fat.env["PATH"] += f":{Path(shutil.copy(BIN / 'uv', fat.tmp_dir)).parent}"
    fat.env["FATSQSH_NODE_CACHE_SIZE"] = "400M"  # a few bases, so that some are evicted
    kind_of_walk = DockerfileWalk if source == "context" else Walk
    walk = kind_of_walk(fat, web, push, seed, source, installer)
    changes = CHANGES[source]
    moves = walk.chance.sample(changes + MISHAPS, len(changes + MISHAPS))
    kinds = ["--layered", "--no-layered"]
    ways = shuffled_rounds([(way, kind) for way in WAYS for kind in kinds], walk.chance)
    expected = walk.from_nothing()
    assert walk.ask("run", "--layered").stdout == expected
    for move in moves:  # they are enough for every way with both kinds of entry
        was_broken = expected is None
        walk.move(move)
        if move in changes or was_broken:
            before, expected = expected, walk.from_nothing()
            assert expected != before or expected is None
        job = walk.ask(*next(ways))
        if job.code == 0:
            assert job.stdout == expected, job
            on_trees = walk.ask("run --unpack", "--layered")
            assert on_trees.stdout == expected, on_trees
        else:
            assert job.stdout == "", job
            assert "fatsqsh: " in job.stderr, job
            assert expected is None or "is damaged" in job.stderr, job
