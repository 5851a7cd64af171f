"""A job imports what was installed, and not a copy in the base or in a mounted home."""

import pytest

from tests.support.artifacts import project, wheel
from tests.support.bases import preinstalled, use_base

USER_SITE = ".local/lib/python3.11/site-packages"
OLD_COPIES = (
    preinstalled("right", "0.5", "opt/old")  # the others have no metadata
    + """cd opt/old; mkdir space tools
    for name in app left space/part space/other tools/__init__; do
        echo 'VERSION = "0.5"' >$name.py
    done
    cd ../..; echo PYTHONPATH=/opt/old >etc/environment
    """
    + preinstalled("patched", "1.0")
    + "echo 'VERSION = \"fork\"' >opt/old/patched.py\n"
)
SHOW = """
import importlib, importlib.metadata
for name in "app left right space.part space.other tools patched".split():
    print(name, importlib.import_module(name).VERSION)
print("finish", open("/seen").read().strip())
print("metadata", importlib.metadata.version("right"))
"""


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.stress)])
def test_wheels_and_requirements_beat_their_copies_on_the_images_path(fat, web, base, installer):
    use_base(fat, base, OLD_COPIES)
    web.put(*wheel("plain", more={"tools/__init__.py": "VERSION = 'of plain'"}))
    name, data = wheel("app", "2.0", ["right==2.0"], more={"space/part.py": "VERSION = '2.0'"})
    finish = "python3 -c 'import app, left; print(app.VERSION, left.VERSION)' >/seen"
    fat.recipe(f'[install]\ninstaller = "{installer}"\nfinish = ["{finish}"]')
    fat.tarball(project("2.0", requirements="left\nplain\npatched") | {f"App/{name}": data})
    job = fat("run", "--strict", "--", "python3", "-c", SHOW)
    assert dict(line.split(maxsplit=1) for line in job.stdout.splitlines()) == {
        "app": "2.0",
        "left": "1.0",
        "right": "2.0",
        "metadata": "2.0",
        "finish": "2.0 1.0",
        "space.part": "2.0",
        "space.other": "0.5",
        "tools": "0.5",
        "patched": "fork",
    }, job
    assert fat("show", fat("key").stdout.strip()).packages["right"] == "2.0"
    mine = fat.write("mine/app.py", "print('mine')").parent
    own_path = [f"--mount={mine}:/mine", "--env=PYTHONPATH=/mine:/opt/old"]
    assert fat("run", *own_path, "--", "python3", "-c", "import app").stdout == "mine\n"


def test_a_mounted_home_shadows_nothing_unless_the_job_turns_its_site_on(fat, base):
    use_base(fat, base, preinstalled("extra", "0.5", f"root/{USER_SITE}"))
    fat.recipe(None)
    fat.tarball(dict([wheel("app", "2.0")]))
    fat.write(f"home/{USER_SITE}/app.py", "VERSION = 'mine'")
    fat.env["HOME"] = fat.tmp_dir / "home"
    show = ["--", "python3", "-c", "import app; print(app.VERSION)"]
    assert fat("run", "--strict", *show).stdout == "2.0\n"
    assert fat("run", "--env=PYTHONNOUSERSITE=", *show).stdout == "mine\n"
    # What the base itself has under /root is still there.
    assert fat("run", "--", "python3", "-c", "import extra").code == 0
