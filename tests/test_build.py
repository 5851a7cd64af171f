"""The main job, under both runtimes."""

import json
import os
import re
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from scripts.debian import debian_base
from tests.support import artifacts
from tests.support.accounts import as_user
from tests.support.artifacts import project, read, unpack, wheel
from tests.support.driver import BIN, REPOSITORY
from tests.support.trees import snapshot

pytestmark = pytest.mark.on_disk  # as on a cluster

VERSIONS = "import app, left, right; print(app.VERSION, left.VERSION, right.VERSION)"

PACKAGES = {"app": "1.0", "left": "1.0", "right": "2.0"}


def main_job(fat, web, **options):
    """A miss, a build, hits, a second commit that reuses the dependency layer, and a prune."""
    assert fat("lookup", **options).status == "miss"
    first = fat.built(**options)
    assert re.search(r"\d\d:\d\d:\d\d requirements: done in", first.stderr)
    manifest = fat.manifest(first)
    assert manifest["method"] == "graft"
    assert not manifest["layer"]["reused"]
    steps = {"download", "requirements", "wheels", "copy base", "graft", "publish"}
    assert manifest["steps"].keys() >= steps
    assert manifest["packages"].items() >= PACKAGES.items()
    for command in ("build", "lookup"):
        hit = fat(command, **options)
        assert hit.status == "hit"
        assert hit.image == first.image
        assert hit.stderr == ""

    fat.env["FATSQSH_TARBALL"] = web.put("second.tar.gz", project("2.0"))
    web.requests.clear()
    assert fat.manifest(fat.built(**options))["layer"]["reused"]
    assert not web.asked_for("simple")
    assert fat("run", "--", "python3", "-c", VERSIONS, **options).stdout == "2.0 1.0 2.0\n"
    assert not list(fat.work.iterdir())

    fat.age(8)
    kinds = [item["kind"] for item in fat("prune", **options).removed]
    assert kinds.count("image") == 2
    assert fat.files() == []


@pytest.mark.stress
def test_the_main_job(fat, web, app, runtime):
    main_job(fat, web)


def test_the_main_job_as_an_ordinary_user_from_an_installed_wheel(fat, web, app, runtime, users):
    main_job(fat, web, prefix=as_user("first"))


@pytest.mark.stress
def test_installed_from_a_git_url(fat, app, installed, tmp_dir):
    make_clone = """mkdir "$0"
        cp -r fatsqsh pyproject.toml README.md LICENSE "$0"
        cd "$0"
        git init -q
        git add .
        git -c user.name=t -c user.email=t commit -qm t"""
    subprocess.run(["sh", "-ec", make_clone, tmp_dir / "clone"], cwd=REPOSITORY, check=True)
    venv = tmp_dir / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    pip = [BIN / "python", "-m", "pip", "--python", venv / "bin/python"]
    options = ["-q", "--no-compile", "--find-links", installed.parents[1] / "wheels"]
    subprocess.run([*pip, "install", *options, f"git+file://{tmp_dir}/clone"], check=True)
    fat.program = [tmp_dir / "venv/bin/fatsqsh"]
    assert fat("run", "--strict", "--", "python3", "-c", VERSIONS).stdout == "1.0 1.0 2.0\n"


def comparable(tree):
    """Leaves out times, and the content of bytecode, which holds the time of its source."""
    result = {}
    for name, facts in tree.items():
        content = facts.content
        if name.endswith(b".pyc"):
            content = None
        result[name] = (facts.mode, facts.owner, content)
    return result


@pytest.mark.stress
def test_a_graft_equals_the_plain_build(fat, web, app, runtime, tmp_dir):
    fat.recipe("""[install]
        setup = [
            "rm -r /etc/apt /etc/ssl /etc/debian_version",
            "mkdir /etc/apt /etc/debian_version; echo 1 >/etc/ssl",
        ]
        finish = [
            "echo 2 >/etc/apt/new; ln /etc/apt/new /linked; ln -s nowhere /dangling; mkfifo /fifo",
            "rm -r /etc/debian_version /etc/pam.d",
            "chmod 600 /etc/issue; mv /etc/profile /etc/moved",
        ]
        check = ["touch /checked"]""")
    trees = {}
    for method in ("graft", "plain"):
        answer = fat.built("--method", method, "--refresh")
        assert fat.manifest(answer)["method"] == method
        assert f"method: {method}" in fat("show", answer.key, "--log").log
        trees[method] = comparable(snapshot(unpack(answer.image, tmp_dir / method)))
    assert trees["graft"] == trees["plain"]
    names = trees["graft"].keys()
    assert any(b"left/__pycache__/" in name for name in names)
    assert b"linked" in names
    assert not {b"checked", b".lock", b"etc/pam.d", b"etc/apt/sources.list"} & names


# Prints what a job sees: the files under its argument, the packages and the variables.
DESCRIBE = """
import importlib.metadata, json, os, pathlib, sys

def describe(path):
    if not path.is_file():
        return None
    return [path.read_text(), path.stat().st_mode, path.stat().st_mtime]

varying = ("FATSQSH_", "SKIP_", "ENROOT_")
print(json.dumps({
    "files": {str(path): describe(path) for path in pathlib.Path(sys.argv[1]).rglob("*")},
    "packages": sorted((each.name, each.version) for each in importlib.metadata.distributions()),
    "variables": {name: text for name, text in os.environ.items() if not name.startswith(varying)},
    "made": os.path.isdir(os.environ["JIT"]),
}))
"""


@pytest.mark.parametrize("source_dir", ["/opt/src", "/tmp/it's here"])
@pytest.mark.stress
def test_a_hit_and_a_fallback_give_the_job_the_same(fat, app, runtime, source_dir):
    fat.recipe(f"""[install]
        source-dir = "{source_dir}"
        finish = ["echo made > App/made; touch -d @1 App/made"]
        [profiles.more]
        packages = ["extra; python_version > '3'", "absent; python_version < '3'"]
        [job-env]
        JIT = "/tmp/jit-{{job}}-{{rank}}"
        TEXT = "$(x) 'y' `z`" """)
    fat.env |= {"FATSQSH_PROFILE": "more", "SLURM_JOB_ID": "7", "SLURM_PROCID": "3"}
    hit = fat("run", "--strict", "--", "python3", "-c", DESCRIBE, source_dir)
    fallback = fat("run", "--cache-dir", "/proc/none", "--", "python3", "-c", DESCRIBE, source_dir)
    assert "installing" in fallback.stderr
    assert "installing" not in hit.stderr
    assert hit.json == fallback.json
    assert ["extra", "1.0"] in hit.packages
    assert hit.made
    names = {os.path.basename(name) for name in hit.files}
    assert names == {"App", "src", "made", "main.py", "requirements.txt"}
    assert hit.variables["JIT"] == "/tmp/jit-7-3"
    assert hit.variables["TEXT"] == "$(x) 'y' `z`"


def test_the_script_installs_where_the_marker_is_another_keys(fat, app, web):
    other = fat.built()
    url = web.put("second.tar.gz", project("2.0"))
    script = fat.write("install.sh", fat("install-script", "--tarball", url).stdout)
    assert "second.tar.gz" not in script.read_text()
    sourced = f". /install.sh && python3 -c '{VERSIONS}'"
    mount = ["--mount", f"{script}:/install.sh"]
    variables = ["--env", f"FATSQSH_TARBALL={url}", "--env", "PIP_INDEX_URL"]
    command = f'[ "$FATSQSH_KEY" = {other.key} ] && {sourced}'
    job = fat("run", *mount, *variables, "--", "sh", "-c", command)
    assert job.stdout.startswith("2.0")


def test_the_script_names_the_flags_for_a_read_only_root(fat, tmp_dir, base):
    root = unpack(base, tmp_dir / "root")
    (root / "dev").mkdir()
    script = fat("install-script").stdout
    read_only = ["bwrap", "--unshare-user", "--ro-bind", root, "/", "--dev", "/dev"]
    done = fat.spawn(*read_only, "sh", "-c", f"{script}\nexit $?").wait()
    assert done.code == 1
    assert "--container-writable" in done.stderr


def test_a_lone_wheel_gets_its_dependencies(fat, web):
    fat.recipe(None)
    name, data = wheel("app", "1.0+cu12", ["right<2", "extra; extra == 'more'"])
    url = web.put(name, data).replace("+", "%2B")
    packages = fat.manifest(fat.built("--tarball", url))["packages"]
    assert packages["app"] == "1.0+cu12"
    assert packages["right"] == "1.0"
    assert "extra" not in packages


def test_uv_installs_the_same_with_bytecode(fat, app):
    fat.recipe('[install]\ninstaller = "uv"')
    answer = fat.built()
    assert fat.manifest(answer)["packages"].items() >= PACKAGES.items()
    packages = "usr/local/lib/python3.11/dist-packages"
    assert read(answer.image, f"{packages}/left-1.0.dist-info/INSTALLER").strip() == "uv"
    listing = subprocess.check_output(["unsquashfs", "-l", answer.image], text=True)
    assert f"{packages}/left/__pycache__/__init__" in listing


def test_setup_can_install_a_debian_package(fat, web, runtime, tmp_dir):
    fat.write(
        "deb/DEBIAN/control",
        "Package: x\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: x\n",
    )
    fat.write("deb/DEBIAN/postinst", "#!/bin/sh -e\necho here >/x; chown man:man /x\n").chmod(0o755)
    fat.shell("dpkg-deb --root-owner-group -b deb site/x.deb")
    fetch = f"import urllib.request as u; u.urlretrieve('{web.url}/x.deb', '/tmp/x.deb')"
    setup = [f'python3 -c "{fetch}"', "apt-get install -y /tmp/x.deb", "! test -e /opt/src/App"]
    fat.recipe(f"[install]\nsetup = {json.dumps(setup)}")
    answer = fat.built("--base", debian_base())
    assert read(answer.image, "x") == "here\n"
    assert fat.manifest(answer)["method"] == "graft"


def test_a_fat_image_can_be_the_base_of_another(fat):
    first = fat.built()
    fat.recipe('[install]\nfinish = ["cat /note /note > /twice"]')
    second = fat.built("--base", first.image)
    assert read(second.image, "twice") == "oneone"
    assert fat("verify", "--deep").code == 0


def test_a_base_that_cannot_be_grafted_is_built_the_plain_way(fat, base, tmp_dir):
    lzma = artifacts.changed_base(base, tmp_dir / "lzma.sqsh", ":", "-comp", "lzma", "-noD", "-noF")
    answer = fat.built("--base", lzma)
    assert "lzma" in fat.manifest(answer)["method-reason"]
    assert "plain way" in answer.stderr
    assert read(answer.image, "note") == "one"


def test_a_rename_across_devices_is_built_the_plain_way(fat):
    rename = '''python3 -c "import os; os.rename('/etc/apt', '/etc/moved')"'''
    fat.recipe(f"[install]\nfinish = {json.dumps([rename])}")
    answer = fat.built()
    assert "renamed a directory" in fat.manifest(answer)["method-reason"]


def test_an_image_is_read_only_and_has_no_devices(fat, base, tmp_dir, runtime):
    devices = ["-all-root", "-comp", "lz4", "-p", "dev d 755 0 0", "-p", "dev/null c 666 0 0 1 3"]
    with_devices = artifacts.changed_base(base, tmp_dir / "devices.sqsh", ":", *devices)
    for method in ("graft", "plain"):
        image = Path(fat.built("--base", with_devices, "--method", method, "--refresh").image)
        assert stat.S_IMODE(image.stat().st_mode) == 0o444
        listing = fat.spawn("unsquashfs", "-ll", image).wait().stdout
        assert not re.search(r"^c", listing, re.MULTILINE)


def test_run_passes_on_arguments_status_and_signals(fat, runtime, sandbox):
    job = fat("run", "--", "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "a b", "$x", "--base")
    assert job.code == 7
    assert job.stdout == "a b|$x|--base|"
    until_signalled = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.1; done"
    call = fat.start("run", "--", "sh", "-c", until_signalled)
    call.wait_for("ready").signal(signal.SIGTERM)
    assert call.wait().code == 9
    sandbox.wait_until_empty()
    assert not list(fat.work.iterdir())


def test_the_install_script_leaves_room_in_a_variable(fat):
    """Job scripts keep it in one, and Linux limits that to 128 KiB."""
    assert len(fat("install-script").stdout) < 110_000
