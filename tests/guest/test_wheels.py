"""The source's own wheels: their bytecode, their modes, and what a bad one gives."""

import pytest

from tests.support.accounts import as_user
from tests.support.artifacts import PACKAGES, read, wheel

# Prints whether the bytecode is of the source as it is now, and the file that it names.
INSPECT_BYTECODE = """
import importlib.util, marshal, app
data = open(app.__cached__, "rb").read()
print(data[8:16] == importlib.util.source_hash(open(app.__file__, "rb").read()))
print(marshal.loads(data[16:]).co_filename)
"""
# Prints the modes of what came from the wheel.
INSPECT_MODES = f"""
import os
for name in ("", "deep", "deep/run", "__init__.py"):
    print("%o" % (os.stat("/{PACKAGES}/app/" + name).st_mode & 0o7777))
"""


def test_the_bytecode_is_valid(fat):
    shipped = {"app/__pycache__/__init__.cpython-311.pyc": "stale"}
    fat.recipe(None)
    fat.tarball(dict([wheel("app", more=shipped)]))
    fat.built()
    job = fat("run", "--", "python3", "-B", "-c", INSPECT_BYTECODE)
    assert job.stdout.split() == ["True", f"/{PACKAGES}/app/__init__.py"]


def test_modes_follow_the_image_and_not_the_builder(fat, users):
    fat.recipe(f"""[install]
        setup = ["mkdir -p /{PACKAGES}", "chmod 2775 /{PACKAGES}", "chmod 555 /"]
        finish = ["python3 inspect_app >seen"]""")
    app = wheel("app", more={"app/deep/run": ""}, programs=["app/deep/run"])
    fat.tarball(dict([app, ("inspect_app", INSPECT_MODES)]))
    answer = fat.built(prefix=[*as_user("first"), "sh", "-c", 'umask 077; exec "$@"', "sh"])
    assert read(answer.image, "opt/src/seen").split() == ["2755", "2755", "755", "644"]


@pytest.mark.parametrize("method", ["plain", "graft"])
def test_a_wheel_is_searched_for_secrets(fat, method):
    fat.recipe('[install]\nsecrets = ["TOKEN"]')
    fat.tarball(dict([wheel("app", more={"app/settings": "a long token"})]))
    answer = fat.fallback("secret", "--method", method, TOKEN="a long token")
    assert "app/settings holds the value of the secret TOKEN" in answer.reason


def test_of_a_file_that_two_wheels_ship_the_bytecode_is_that_of_the_one_that_stays(fat):
    fat.recipe(None)
    wheels = [wheel(name, more={"same.py": f"NAME = {name!r}"}) for name in ("one", "two")]
    fat.tarball(dict(wheels))
    show = "import same; print(open(same.__file__).read() == f'NAME = {same.NAME!r}')"
    assert fat("run", "--strict", "--", "python3", "-c", show).stdout == "True\n"


@pytest.mark.parametrize("member", ["../outside.py", "app/__init__.py/below"])
def test_pip_refuses_a_bad_wheel(fat, member):
    fat.recipe(None)
    fat.tarball(dict([wheel("app", more={member: ""})]))
    answer = fat.start("build")
    answer.process.wait()
    assert answer.status == "fallback"
    assert "pip failed" in answer.reason


def test_a_build_and_a_job_name_the_damaged_wheel(fat):
    name, data = wheel("app", more={"app/file.py": "# whole"})
    fat.recipe(None)
    fat.tarball(dict([wheel("other"), (name, data.replace(b"# whole", b"# wrong"))]))
    message = f"the wheel {name} cannot be read (app/file.py is damaged)"
    assert message in fat.fallback("tarball").reason
    job = fat.start("run", "--", "true")
    job.process.wait()  # pip prints a traceback, which `wait` would take for ours
    assert job.code != 0
    assert message in job.stdout + job.stderr
