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

VERSIONS = "import app, left, right; print(app.VERSION, left.VERSION, right.VERSION)"


def main_job(fat, web, **options):
    assert fat("lookup", **options).status == "miss"
    first = fat.built(**options)
    assert re.search(r"\d\d:\d\d:\d\d requirements: done in", first.stderr)
    manifest = fat.manifest(first)
    assert manifest["method"] == "graft" and not manifest["layer"]["reused"]
    assert {"download", "requirements", "wheels", "copy base", "graft", "publish"} <= manifest[
        "steps"
    ].keys()
    assert manifest["packages"].items() >= {"app": "1.0", "left": "1.0", "right": "2.0"}.items()
    for command in ("build", "lookup"):
        hit = fat(command, **options)
        assert (hit.status, hit.image, hit.stderr) == ("hit", first.image, "")

    fat.env["FATSQSH_TARBALL"] = web.put("second.tar.gz", project("2.0"))
    web.requests.clear()
    assert fat.manifest(fat.built(**options))["layer"]["reused"]
    assert not web.asked_for("simple")
    assert fat("run", "--", "python3", "-c", VERSIONS, **options).stdout == "2.0 1.0 2.0\n"
    assert not list(fat.work.iterdir())

    fat.age(8)
    assert len([item for item in fat("prune", **options).removed if item["kind"] == "image"]) == 2
    assert fat.files() == []


def test_the_main_job(fat, web, app, runtime):
    main_job(fat, web)


def test_the_main_job_as_an_ordinary_user_from_an_installed_wheel(fat, web, app, runtime, users):
    main_job(fat, web, prefix=as_user("first"))


def test_installed_from_a_git_url(fat, app, installed, tmp_dir):
    files = ["fatsqsh", "pyproject.toml", "README.md", "LICENSE"]
    copy = f"mkdir $0; cp -r {' '.join(files)} $0; cd $0; git init -q; git add .; git -c user.name=t -c user.email=t "
    subprocess.run(
        ["sh", "-ec", copy + "commit -qm t", tmp_dir / "clone"], cwd=REPOSITORY, check=True
    )
    subprocess.run(
        ["/usr/bin/python3", "-m", "venv", "--without-pip", tmp_dir / "venv"], check=True
    )
    pip = [
        BIN / "python",
        "-m",
        "pip",
        "--python",
        tmp_dir / "venv/bin/python",
        "install",
        "-q",
        "--no-compile",
    ]
    subprocess.run(
        [*pip, "--find-links", installed.parents[1] / "wheels", f"git+file://{tmp_dir}/clone"],
        check=True,
    )
    fat.program = [tmp_dir / "venv/bin/fatsqsh"]
    assert fat("run", "--strict", "--", "python3", "-c", VERSIONS).stdout == "1.0 1.0 2.0\n"


def test_a_graft_equals_the_plain_build(fat, web, app, runtime, tmp_dir):
    fat.recipe("""[install]
        setup = ["rm -r /etc/apt /etc/ssl /etc/debian_version; mkdir /etc/apt /etc/debian_version; echo 1 >/etc/ssl"]
        finish = ["echo 2 >/etc/apt/new; ln /etc/apt/new /linked; ln -s nowhere /dangling; mkfifo /fifo",
                  "rm -r /etc/debian_version /etc/pam.d; chmod 600 /etc/issue; mv /etc/profile /etc/moved"]
        check = ["touch /checked"]""")
    trees = []
    for method in ("graft", "plain"):
        answer = fat.built("--method", method, "--refresh")
        assert (
            fat.manifest(answer)["method"] == method
            and f"method: {method}" in fat("show", answer.key, "--log").log
        )
        tree = snapshot(unpack(answer.image, tmp_dir / method))
        # Bytecode holds the time at which its source was installed.
        trees.append(
            {
                name: (facts.mode, facts.owner, name.endswith(b".pyc") or facts.content)
                for name, facts in tree.items()
            }
        )
    assert trees[0] == trees[1]
    assert any(b"left/__pycache__/" in name for name in trees[0]) and b"linked" in trees[0]
    assert not {b"checked", b".lock", b"etc/pam.d", b"etc/apt/sources.list"} & trees[0].keys()


DESCRIBE = """
import importlib.metadata, json, os, pathlib, sys
files = {str(p): p.is_file() and [p.read_text(), p.stat().st_mode, p.stat().st_mtime] for p in pathlib.Path(sys.argv[1]).rglob("*")}
variables = {k: v for k, v in os.environ.items() if not k.startswith(("FATSQSH_", "SKIP_", "ENROOT_"))}
packages = sorted((d.name, d.version) for d in importlib.metadata.distributions())
print(json.dumps({"files": files, "packages": packages, "variables": variables, "made": os.path.isdir(os.environ["JIT"])}))
"""


@pytest.mark.parametrize("source_dir", ["/opt/src", "/tmp/it's here"])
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
    assert "installing" in fallback.stderr and "installing" not in hit.stderr
    assert hit.json == fallback.json
    assert ["extra", "1.0"] in hit.packages and hit.made
    assert {os.path.basename(name) for name in hit.files} == {
        "App",
        "src",
        "made",
        "main.py",
        "requirements.txt",
    }
    assert (hit.variables["JIT"], hit.variables["TEXT"]) == ("/tmp/jit-7-3", "$(x) 'y' `z`")


def test_the_script_installs_where_the_marker_is_another_keys(fat, app, web):
    other = fat.built()
    url = web.put("second.tar.gz", project("2.0"))
    script = fat.write("install.sh", fat("install-script", "--tarball", url).stdout)
    assert "second.tar.gz" not in script.read_text()
    sourced = f". /install.sh && python3 -c '{VERSIONS}'"
    lent = [
        "--mount",
        f"{script}:/install.sh",
        "--env",
        f"FATSQSH_TARBALL={url}",
        "--env",
        "PIP_INDEX_URL",
    ]
    assert (
        fat(
            "run", *lent, "--", "sh", "-c", f'[ "$FATSQSH_KEY" = {other.key} ] && {sourced}'
        ).stdout[:3]
        == "2.0"
    )


def test_the_script_names_the_flags_for_a_read_only_root(fat, tmp_dir, base):
    root = unpack(base, tmp_dir / "root")
    (root / "dev").mkdir()
    script = fat("install-script").stdout
    done = fat.spawn(
        "bwrap",
        "--unshare-user",
        "--ro-bind",
        root,
        "/",
        "--dev",
        "/dev",
        "sh",
        "-c",
        f"{script}\nexit $?",
    ).wait()
    assert done.code == 1 and "--container-writable" in done.stderr


def test_a_lone_wheel_gets_its_dependencies(fat, web):
    fat.recipe(None)
    name, data = wheel("app", "1.0+cu12", ["right<2", "extra; extra == 'more'"])
    packages = fat.manifest(fat.built("--tarball", web.put(name, data).replace("+", "%2B")))[
        "packages"
    ]
    assert (packages["app"], packages["right"]) == ("1.0+cu12", "1.0") and "extra" not in packages


def test_uv_installs_the_same_with_bytecode(fat, app):
    fat.recipe('[install]\ninstaller = "uv"')
    answer = fat.built()
    assert (
        fat.manifest(answer)["packages"].items()
        >= {"app": "1.0", "left": "1.0", "right": "2.0"}.items()
    )
    packages = "usr/local/lib/python3.11/dist-packages"
    assert read(answer.image, f"{packages}/left-1.0.dist-info/INSTALLER").strip() == "uv"
    listing = subprocess.run(
        ["unsquashfs", "-l", answer.image], capture_output=True, text=True
    ).stdout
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
    assert read(answer.image, "x") == "here\n" and fat.manifest(answer)["method"] == "graft"


def test_a_fat_image_can_be_the_base_of_another(fat):
    first = fat.built()
    fat.recipe('[install]\nfinish = ["cat /note /note > /twice"]')
    second = fat.built("--base", first.image)
    assert read(second.image, "twice") == "oneone" and fat("verify", "--deep").code == 0


def test_a_base_that_cannot_be_grafted_is_built_the_plain_way(fat, base, tmp_dir):
    answer = fat.built(
        "--base",
        artifacts.changed_base(base, tmp_dir / "lzma.sqsh", ":", "-comp", "lzma", "-noD", "-noF"),
    )
    assert "lzma" in fat.manifest(answer)["method-reason"] and "plain way" in answer.stderr
    assert read(answer.image, "note") == "one"


def test_a_rename_across_devices_is_built_the_plain_way(fat):
    fat.recipe(
        """[install]\nfinish = ['''python3 -c "import os; os.rename('/etc/apt', '/etc/moved')"''']"""
    )
    answer = fat.built()
    assert "renamed a directory" in fat.manifest(answer)["method-reason"]


def test_an_image_is_read_only_and_has_no_devices(fat, base, tmp_dir, runtime):
    devices = ["-all-root", "-comp", "lz4", "-p", "dev d 755 0 0", "-p", "dev/null c 666 0 0 1 3"]
    with_devices = artifacts.changed_base(base, tmp_dir / "devices.sqsh", ":", *devices)
    for method in ("graft", "plain"):
        image = Path(fat.built("--base", with_devices, "--method", method, "--refresh").image)
        assert stat.S_IMODE(image.stat().st_mode) == 0o444
        assert not re.search(
            r"^c", fat.spawn("unsquashfs", "-ll", image).wait().stdout, re.MULTILINE
        )


def test_run_passes_on_arguments_status_and_signals(fat, runtime, sandbox):
    assert (
        fat("run", "--", "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "a b", "$x", "--base").code
        == 7
    )
    assert fat.calls[-1].stdout == "a b|$x|--base|"
    call = fat.start(
        "run", "--", "sh", "-c", "trap 'exit 9' TERM; echo ready; while :; do sleep 0.1; done"
    )
    call.wait_for("ready").signal(signal.SIGTERM)
    assert call.wait().code == 9
    sandbox.wait_until_empty()
    assert not list(fat.work.iterdir())
