"""After any edit, a live job has what `pip install -e .` would give, and builds only if it must."""

import random

import pytest

from tests.support import real
from tests.support.checkouts import Checkout

pytestmark = pytest.mark.stress

SETUP = """
import glob, os, pathlib, setuptools, sys
sys.path.insert(0, ".")
import deps
for proto in map(pathlib.Path, glob.glob("protos/*.proto")):
    pathlib.Path(f"app/{proto.stem}_pb2.py").write_text(f"TEXT = {proto.read_text()!r}")
os.makedirs("app/made", exist_ok=True)
pathlib.Path("app/made/__init__.py").write_text("MADE = 1")
extras = [pathlib.Path(f"extras/{name}.txt") for name in ("cpu", "cuda")]
setuptools.setup(
    install_requires=deps.PINS,
    extras_require={path.stem: path.read_text().split() for path in extras if path.exists()},
    ext_modules=[setuptools.Extension("app._C", ["csrc/c.c"], include_dirs=["mine", "include"])],
    keywords=["vendored"] if os.path.isdir("third_party/cutlass") else [],
    entry_points={"plugins": [f"{name} = app" for name in sorted(os.listdir("plugins"))]},
    description="local" if os.path.exists("local.cfg") else "plain",
)
"""
PYPROJECT = """
[project]
name = "app"
dynamic = ["version", "dependencies", "optional-dependencies", "entry-points", "description",
    "keywords"]
[tool.setuptools]
dynamic.version.attr = "app.about.VERSION"
packages.find.include = ["app*", "recipes*"]
"""
EXTENSION = """#include <Python.h>
#include "doc.h"
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", DOC, -1, NULL};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
"""
FILES = {
    "setup.py": SETUP,
    "pyproject.toml": PYPROJECT,
    "deps.py": "PINS = []",
    "protos/msg.proto": "first",
    "plugins/one": "",
    "csrc/c.c": EXTENSION,
    "include/doc.h": '#define DOC "first"',
    "mine/other.h": "",
    "extras/cpu.txt": "",
    "extras/docs.txt": "",
    "csrc/unused.c": "",
    "app/__init__.py": "",
    "app/about.py": "VERSION = '1.0'",
    "app/model.py": "SIZE = 1",
    "configs/small.yaml": "",
    "train.py": "",
    ".gitignore": "*_pb2.py\n*.egg-info\n*.so\nmade",
}
# What an install outside the container has once left in the checkout.
OLD_PRODUCTS = {
    "app/msg_pb2.py": "TEXT = 'old'",
    "app/made/__init__.py": "MADE = 'old'",
    "app.egg-info/PKG-INFO": "Metadata-Version: 2.1\nName: app\nVersion: 0.1\n",
}
READ = {
    "a pin": {"deps.py": "PINS = ['tabulate']"},
    "a globbed file": {"protos/msg.proto": "second"},
    "a new globbed file": {"protos/more.proto": "more"},
    "the version": {"app/about.py": "VERSION = '2.0'"},
    "a new package": {"recipes/c.py": ""},
    "a header": {"include/doc.h": '#define DOC "second"'},
    "a header that comes first": {"mine/doc.h": '#define DOC "mine"'},
    "a file whose name is computed": {"extras/cuda.txt": "tabulate"},
    "a directory that is looked for": {"third_party/cutlass/gemm.h": ""},
    "a listed name": {"plugins/two": ""},
    "a file that is looked for": {"local.cfg": ""},
}
UNREAD = {
    "a module": {"app/model.py": "SIZE = 2"},
    "a new module": {"app/data.py": "", "evaluate.py": ""},
    "a new inner package": {"app/layers/__init__.py": "", "app/layers/norm.py": ""},
    "an unused source": {"csrc/unused.c": "// edited"},
    "settings": {"configs/small.yaml": "edited", "configs/large.yaml": ""},
    "results": {"loss.json": "", "runs/1/loss.json": "", "runs/1/model.pt": bytes(1 << 20)},
}
LOOK = """
import importlib, importlib.metadata as metadata, os, sys
print(metadata.version("app"), metadata.requires("app") or [])
print(metadata.metadata("app")["Summary"], metadata.metadata("app")["Keywords"])
print([point.name for point in metadata.entry_points(group="plugins")].count("two") > 0)
os.chdir("/")
for name in sys.argv[1:]:
    try:
        module = importlib.import_module(name)
        print(name, module.__doc__, {key: it for key, it in vars(module).items() if key.isupper()})
    except ImportError:
        print(name, "is missing")
"""
MODULES = "app._C app.msg_pb2 app.more_pb2 app.made app.model app.layers.norm recipes.c tabulate"
COMMAND = ["python3", "-Bc", LOOK, *MODULES.split()]


@pytest.fixture(autouse=True)
def live_on_a_real_base(fat):
    fat.recipe(None)
    fat.env |= {"FATSQSH_BASE": real.base("dpkg"), "PIP_FIND_LINKS": real.WHEELS}
    fat.env |= {"FATSQSH_LIVE": "1", "FATSQSH_LAYERED": "1"}


def status_with(fat, checkout, files):
    """What `lookup` says while the checkout has these files."""
    checkout.write(files)
    status = fat("lookup").status
    checkout.git("clean", "-dfq")
    checkout.git("checkout", "--quiet", ".")
    return status


def test_a_walk_through_edits(fat):
    checkout = Checkout(fat, FILES).use()
    checkout.write(OLD_PRODUCTS)
    first = fat.built()
    statuses = {edit: status_with(fat, checkout, files) for edit, files in (READ | UNREAD).items()}
    assert statuses == dict.fromkeys(READ, "miss") | dict.fromkeys(UNREAD, "hit")

    chance = random.Random(1)
    read, unread = (chance.sample(list(edits.values()), len(edits)) for edits in (READ, UNREAD))
    for edits, status in [(read[:4], "built"), (unread, "hit"), (read[4:], "built")]:
        for files in edits:
            checkout.write(files)
        assert fat("build").status == status
        job = fat("run", "--strict", f"--chdir={checkout.path}", "--", *COMMAND)
        install = "cd /opt/src; python3 -m pip install -e ."
        assert job.stdout == real.with_plain_pip("dpkg", install, COMMAND, checkout.path), job
    assert "is missing" not in job.stdout

    checkout.git("clean", "-dfq")
    checkout.git("checkout", "--quiet", ".")
    assert fat("lookup", "--strict").key == first.key


HATCH = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "app"
version = "1"
[tool.hatch.build.targets.wheel]
packages = ["app"]
force-include = { "vendor" = "vendored" }
"""


def test_what_the_backend_copies_is_read(fat):
    files = {"pyproject.toml": HATCH, "app/__init__.py": "", "vendor/tool.py": "V = 1"}
    checkout = Checkout(fat, files).use()
    fat.built()
    assert status_with(fat, checkout, {"app/__init__.py": "V = 2"}) == "hit"
    assert status_with(fat, checkout, {"vendor/table.bin": ""}) == "miss"
    checkout.write({"vendor/vocabulary": bytes(1 << 20), "model.pt": bytes(1 << 20)})
    refused = fat("run", "--", "echo", "ran")
    assert (refused.code != 0, refused.stdout) == (True, ""), refused
    assert "the install reads vendor/vocabulary, which is untracked" in refused.stderr
    (checkout.path / "vendor/vocabulary").unlink()
    checkout.write({"vendor/tool.py": "V = 2"})
    job = fat("run", "--", "python3", "-Bc", "import vendored.tool; print(vendored.tool.V)")
    assert job.stdout == "2\n", job
    assert "the install reads what has changed in the checkout: vendor/tool.py" in job.stderr
