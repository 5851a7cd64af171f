"""A seeded walk through what users change, asked for in every way that starts a job.

After each move the job must see what a build from nothing gives, or fail loudly.
"""

import os
import random
import shutil
from pathlib import Path

import pytest

from tests.support.artifacts import changed_base, wheel
from tests.support.checkouts import Checkout
from tests.support.cluster import PYXIS
from tests.support.damage import flip_a_byte
from tests.support.driver import BIN

RECIPE = """[install]
installer = "{installer}"
wheels = ["*.whl"]
env = {{ FLAVOUR = "{flavour}" }}
finish = ["test ! -e broken", "echo $FLAVOUR >/flavour"]
"""
LOOK = """
import glob, importlib.metadata, os, app, upstream
print(os.environ["BASE"], open("/flavour").read(), open("/opt/src/note").read())
print(app.MARK, upstream.MARK)
print(sorted(glob.glob("/opt/src/shape*") + glob.glob("/opt/src/shape/*")))
print(sorted((one.name, one.version) for one in importlib.metadata.distributions()))
"""
COMMAND = ["--", "python3", "-c", LOOK]
REQUIREMENTS = ["right==1.0", "right==2.0", "right==1.0\nextra", ""]
CHANGES = ["source", "wheel", "requirement", "upstream", "tag", "base", "variable", "breakage"]
MISHAPS = ["damage", "purge"]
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
        self.files |= {"note": "first", "shapes": ""}
        self.checkout = None
        if source == "checkout":
            self.checkout = Checkout(fat, self.files).use()
        self.lines = None
        self.fresh_base = None  # the same base, under a name that has never meant another
        for move in (self.upstream, self.requirement, self.wheel, self.variable, self.base):
            move()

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
        self.commit({"requirements.txt": f"left\n{self.lines}\nupstream @ {self.upstream_url}"})

    def upstream(self):
        self.upstream_url = self.web.put(*wheel("upstream", code=f"MARK = {self.count}"))

    def tag_moves(self):
        self.fat.env["FATSQSH_BASE"] = self.push(self.tag, self.count)
        self.fresh_base = self.local_base("fresh.sqsh")
        self.fat.age(1, "base/*.json")  # a tag is asked about hourly

    def base(self):
        self.fresh_base = self.fat.env["FATSQSH_BASE"] = self.local_base("local.sqsh")

    def local_base(self, name):
        script = f"echo BASE={self.count} >etc/environment"
        image = changed_base(self.slim, self.fat.tmp_dir / "new.sqsh", script)
        return image.rename(self.fat.tmp_dir / name)

    def variable(self):
        self.fat.recipe(RECIPE.format(installer=self.installer, flavour=self.count))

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
        victim = self.recent_file(".sqsh", ".tar", ".whole", ".json")
        victim.unlink()
        return victim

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
        job = self.fat("run", *options, *COMMAND)
        shutil.rmtree(cache)
        assert (job.code != 0) == ("broken" in self.files), job
        return job.stdout or None

    def ask(self, way, kind):
        print("ask", way, kind)
        if way != "enter":
            return self.fat(*way.split(), kind, *COMMAND)
        self.fat("build", kind)
        return self.fat.spawn("srun", "fatsqsh", "enter", *COMMAND).wait()


def shuffled_rounds(choices, chance):
    """Each comes once before any comes again."""
    while True:
        yield from chance.sample(choices, len(choices))


@pytest.mark.parametrize(
    "seed, source, installer, length",
    [(1, "tarball", "uv", 4), (2, "tarball", "pip", 20), (3, "checkout", "uv", 20)],
)
@pytest.mark.stress
def test_a_job_sees_what_a_build_from_nothing_gives(
    fat, web, push, hook, seed, source, installer, length
):
    fat.env["PATH"] += f":{Path(shutil.copy(BIN / 'uv', fat.tmp_dir)).parent}"
    walk = Walk(fat, web, push, seed, source, installer)
    moves = shuffled_rounds(CHANGES + MISHAPS, walk.chance)
    kinds = ["--layered", "--no-layered"]
    ways = shuffled_rounds([(way, kind) for way in WAYS for kind in kinds], walk.chance)
    expected = walk.from_nothing()
    assert walk.ask("run", "--layered").stdout == expected
    for _ in range(length):
        was_broken = expected is None
        move = next(moves)
        walk.move(move)
        if move in CHANGES or was_broken:
            before, expected = expected, walk.from_nothing()
            assert expected != before or expected is None
        job = walk.ask(*next(ways))
        if job.code == 0:
            assert job.stdout == expected, job
        else:
            assert job.stdout == "", job
            assert "fatsqsh: " in job.stderr, job
            assert expected is None or "is damaged" in job.stderr, job
