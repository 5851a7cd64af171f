"""Options, variables, output and exit codes."""

import hashlib
import os
import re
import shutil
import sys

import pytest

from fatsqsh.cli.app import COMMANDS
from tests.support import artifacts

REPORT = 'echo "$SKIP_INSTALL|${FATSQSH_IMAGE-unset}|${FATSQSH_STATUS-unset}"'


def test_the_three_formats(fat):
    answer = fat.built()
    assert re.fullmatch("[0-9a-f]{16}", answer.key)
    assert fat("key").stdout == answer.key + "\n"
    image = f"{fat.cache}/fat-{answer.key}.sqsh"
    assert answer.json == {
        "status": "built",
        "key": answer.key,
        "image": image,
        "skip_install": True,
        "srun_args": [f"--container-image={image}", *answer.srun_args[1:]],
        "env": answer.env | {"SKIP_INSTALL": "1"},
        "command": ["/bin/sh", *answer.command[1:]],
    }
    lines = [
        f"FATSQSH_IMAGE={image}",
        "SKIP_INSTALL=1",
        f"FATSQSH_KEY={answer.key}",
        "FATSQSH_STATUS=hit",
    ]
    assert fat("lookup", "--format", "env").stdout.splitlines() == lines
    assert fat.text("build").stdout.splitlines() == [f"export {line}" for line in lines]


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_relative_cache_with_awkward_characters(fat, shell):
    name = "a b'c\"$HOME`id`;%s,:\\é"
    done = fat.shell(
        f'set -eu; eval "$(fatsqsh build --strict)"; {REPORT}', shell, FATSQSH_CACHE_DIR=name
    )
    assert done.stdout == f"1|{next((fat.tmp_dir / name).glob('*.sqsh'))}|built\n"


def test_a_miss_gives_the_base_and_makes_nothing(fat, base):
    done = fat.shell(
        f'set -euo pipefail; eval "$(fatsqsh lookup)"; {REPORT}',
        SKIP_INSTALL=1,
        FATSQSH_IMAGE="old",
    )
    assert (done.stdout, done.stderr) == (f"0|{base}|miss\n", "")
    assert not fat.cache.exists()
    assert fat("lookup", "--base", "docker://r.example/a/b:1").image == "r.example#a/b:1"
    assert fat("lookup", "--base", os.path.relpath(base, fat.tmp_dir)).image == str(base)


def test_strict_stops_a_script(fat):
    assert fat("lookup", "--strict").code == fat("lookup", FATSQSH_STRICT="yes").code == 1
    done = fat.shell('set -e; eval "$(fatsqsh build --strict --base /none.sqsh)"; echo on')
    assert (done.code, done.stdout) == (1, "")
    assert "fatsqsh: error: " in done.stderr
    assert "falling back" not in done.stderr


@pytest.mark.parametrize(
    "words, named",
    [
        ("build --cahce-dir x", "Possible options: --cache-dir"),
        ("biuld", "Did you mean 'build'"),
        ("build --lock-timeout 5", "not a duration"),
        ("lookup --sha256 abc", "--sha256"),
        ("lookup --base ''", "no base given"),
        ("lookup --base UPPER/Case", "neither a registry image"),
        ("lookup --tarball ftp://host/x", "ftp://"),
        ("lookup --arch vax", "not an architecture"),
        ("lookup --format xml", "not one of"),
        ("lookup --recipe absent.toml", "absent.toml"),
        ("lookup --profile ray", "unknown profile 'ray'"),
        ("submit --cpus many", "--cpus"),
    ],
)
def test_a_mistake_stops_a_script_and_leaves_nothing_inherited(fat, words, named):
    script = f"set -euo pipefail; trap '{REPORT}' EXIT; eval \"$(fatsqsh {words})\"; echo on"
    done = fat.shell(script, SKIP_INSTALL=1, FATSQSH_IMAGE="old", FATSQSH_STATUS="hit")
    assert (done.code, done.stdout) == (2, "0|unset|unset\n")
    assert named in done.stderr


@pytest.mark.parametrize(
    "recipe, named",
    [
        ("[install]\npakages = []", "did you mean 'packages'"),
        ("[instal]", "did you mean 'install'"),
        ("packages = []", "belongs under an [install]"),
        ("[install", "not valid TOML"),
        ('[install]\ninstaller = "conda"', "pip, uv"),
        ('[install]\nsource-dir = "src"', "absolute path"),
        ('[install]\nwheels = ["../x.whl"]', "not inside the tarball"),
        ('[install]\npass-env = ["SLURM_JOB_ID"]', "MPI"),
        ("[install]\nwheel-deps = 1", "wheel-deps in [install] must be true or false"),
        ("[profiles.gpu]\nsetup = [1]", "setup in [profiles.gpu] must be a list of strings"),
        ('[install]\nsetup = ["\\u0000"]', "setup in [install] holds a NUL"),
        ("[job-env]\nA = true", "A of [job-env] must be a string"),
        ('[step]\nrun = ["true"]', "write [[step]]"),
        ('[job-env]\nA = "{rnak}"', "did you mean 'rank'"),
    ],
)
def test_a_mistake_in_the_recipe(fat, recipe, named):
    fat.recipe(recipe)
    answer = fat("build")
    assert (answer.code, answer.image, answer.skip_install) == (2, None, False)
    assert named in answer.stderr


def test_a_flag_beats_a_variable_and_an_empty_one_is_unset(fat, small_base):
    plain = fat("key").stdout
    assert fat("key", FATSQSH_ARCH="", FATSQSH_SHA256="").stdout == plain
    assert (
        fat("key", FATSQSH_ARCH="s390x").stdout
        == fat("key", "--arch", "s390x", FATSQSH_ARCH="vax").stdout
        != plain
    )
    assert fat.built(FATSQSH_CACHE_DIR="", XDG_CACHE_HOME=fat.tmp_dir / "xdg").image.startswith(
        f"{fat.tmp_dir}/xdg/fatsqsh/"
    )


def test_a_foreign_architecture_hits_or_falls_back(fat, small_base):
    answer = fat.fallback("architecture", "--arch", "s390x")
    assert answer.key != fat.built().key
    shutil.copy(artifacts.slim_base(), fat.cache / f"fat-{answer.key}.sqsh")
    assert fat("build", "--arch", "s390x").status == "hit"


def test_a_pinned_lookup_imports_nothing_heavy_and_makes_few_calls_on_the_cache(fat, web):
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    content = (web.directory / "app.tar.gz").read_bytes()
    fat.env["FATSQSH_SHA256"] = hashlib.sha256(content).hexdigest()
    fat.built()
    web.requests.clear()
    imports = fat.spawn(
        sys.executable, "-X", "importtime", "-m", "fatsqsh", "lookup", "--strict"
    ).wait()
    assert imports.code == 0
    assert "fatsqsh.bake.lookup" in imports.stderr
    assert not web.requests
    assert not re.search(
        r"\| +(requests|filelock|rich|lz4|lzallright|backports|zlib_ng)", imports.stderr
    )
    assert (
        fat("lookup", prefix=["strace", "-f", "-e", "%file", "-o", "trace"], SLURM_JOB_ID=1).status
        == "hit"
    )
    assert (
        fat("lookup", prefix=["strace", "-f", "-e", "%file", "-o", "trace"], SLURM_JOB_ID=2).status
        == "hit"
    )
    assert (
        0
        < sum(str(fat.cache) in line for line in (fat.tmp_dir / "trace").read_text().splitlines())
        <= 10
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(fat, command):
    """Each command starts afresh here, so this shows too that it imports all that it needs."""
    done = fat.spawn(*fat.program, command, "--help").wait()
    assert done.code == 0
    assert f"fatsqsh {command}" in done.stdout.partition("Example:")[2]


def test_version_and_completion(fat):
    assert re.fullmatch(r"fatsqsh \d+\.\d+\.\d+\n", fat.text("--version").stdout)
    complete = """eval "$(fatsqsh completion bash)"
        COMP_WORDS=(%s); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p fatsqsh | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${COMPREPLY[@]}" """
    for words, expected in [
        ("ver", "verify"),
        ("prune --ol", "--older-than"),
        ("build --runtime en", "enroot"),
    ]:
        assert fat.shell(complete % f"fatsqsh {words}").stdout.split() == [expected]


def test_a_terminal_gets_bars_and_a_line_for_each_step(fat, web):
    fat.env |= {
        "FATSQSH_TARBALL": web.put("app.tar.gz", {"App/note": "one"}),
        "TERM": "xterm",
        "LANG": "C.UTF-8",
    }
    on_terminal = ["script", "-qec", "stty cols 80; fatsqsh build >/dev/null", "/dev/null"]
    screen = fat.spawn(*on_terminal).wait().stdout
    assert "━" in screen
    assert re.search(r"✓\S* download", screen)
    assert not re.search(r"✓\S* publish", screen)
    assert fat.spawn(*on_terminal).wait().stdout == ""
