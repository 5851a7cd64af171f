"""The Python API, called as a launcher calls it."""

import base64
import gc
import os
import signal
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fatsqsh
from fatsqsh.launch.container_options import OWN_LINE
from tests.support.driver import QUICK


@pytest.fixture(autouse=True)
def variables(fat, monkeypatch):
    """Give this process the variables that `fat` gives a command, and no others."""
    for name in list(os.environ):
        monkeypatch.delenv(name)
    for name, value in fat.env.items():
        monkeypatch.setenv(name, value)


class Steps(fatsqsh.Listener):
    def __init__(self):
        self.names = []

    def began(self, step):
        self.names.append(step)


def process_state():
    status = Path("/proc/self/status").read_text().splitlines()
    return {
        "environment": dict(os.environ),
        "umask": [line for line in status if line.startswith("Umask")],
        "handlers": [signal.getsignal(number) for number in signal.Signals],
        "gc": gc.isenabled(),
        "switch interval": sys.getswitchinterval(),
        "directory": os.getcwd(),
    }


def test_a_miss_a_build_a_hit_and_a_prune_leave_the_caller_alone(fat, base, capfd):
    before = process_state()
    miss = fatsqsh.lookup()
    built = fatsqsh.build()
    hit = fatsqsh.submit()
    fat.age(days=30)
    pruned = fatsqsh.prune(older_than=86400)

    assert (miss.status, miss.image, miss.skip_install) == ("miss", str(base), False)
    assert (built.status, built.skip_install, built.reason) == ("built", True, None)
    assert (hit.status, hit.image) == ("hit", built.image)
    assert built.key == fatsqsh.key() == fat("key").stdout.strip()
    assert pruned.freed > 0
    assert not Path(built.image).exists()
    assert process_state() == before
    assert capfd.readouterr() == ("", "")


def test_threads_share_one_build_and_each_has_its_own_listener():
    listeners = [Steps() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda steps: fatsqsh.build(listener=steps), listeners))
    assert sorted(result.status for result in results) == ["built", "hit", "hit"]
    for result, steps in zip(results, listeners, strict=True):
        assert ("copy base" in steps.names) == (result.status == "built")


def test_a_fallback_is_a_result(fat, base):
    fat.write("recipe.toml", '[install]\nsetup = ["false"]')
    result = fatsqsh.build()
    assert result.status is fatsqsh.Status.FALLBACK
    assert result.cause is fatsqsh.Cause.RECIPE
    assert result.image == str(base)
    assert "false" in result.reason
    assert Path(result.log).is_file()


def test_a_keyword_beats_a_variable_unless_it_is_none(monkeypatch):
    native = fatsqsh.key()
    foreign = fatsqsh.key(arch="s390x")
    monkeypatch.setenv("FATSQSH_ARCH", "s390x")
    assert native != foreign
    assert fatsqsh.key(arch=None) == foreign
    assert fatsqsh.key(arch=os.uname().machine) == native


def test_keywords_take_paths_numbers_and_the_flags_text(fat, base):
    recipe = fat.write("other.toml", QUICK + '[profiles.ray]\nsalt = "1"')
    as_values = fatsqsh.lookup(
        base=base, recipe=recipe, profile=["ray"], cache_timeout=2.5, max_unpacked_size=1024
    )
    as_text = fatsqsh.lookup(
        recipe=str(recipe), profile="ray", cache_timeout="2.5s", max_unpacked_size="1K"
    )
    assert as_values.key == as_text.key != fatsqsh.key()
    assert as_values.env | {OWN_LINE: "random"} == as_text.env | {OWN_LINE: "random"}


@pytest.mark.parametrize(
    "options, named",
    [
        ({"cahce_dir": "x"}, "cahce_dir"),
        ({"base": ""}, "no base given"),
        ({"base": 3}, "--base"),
        ({"cache_dir": "a\0b"}, "--cache-dir"),
        ({"lock_timeout": -1}, "--lock-timeout"),
        ({"lock_timeout": float("nan")}, "--lock-timeout"),
        ({"lock_timeout": True}, "--lock-timeout"),
        ({"cache_timeout": 0}, "more than 0"),
        ({"runtime": "docker"}, "not one of"),
    ],
)
def test_a_mistake_raises(options, named):
    with pytest.raises(fatsqsh.UsageError, match=named):
        fatsqsh.build(**options)


def test_a_result_keeps_the_variables_of_its_call(fat, monkeypatch):
    fat.write("recipe.toml", '[install]\npass-env = ["TOKEN"]\nfinish = ["echo $TOKEN >/note"]')
    monkeypatch.setenv("TOKEN", "during")
    result = fatsqsh.lookup()
    monkeypatch.setenv("TOKEN", "afterwards")
    job = fat.spawn(*result.command(["cat", "/note"]), TOKEN="afterwards", **result.env).wait()
    assert job.stdout == "during\n", job


def test_json_gives_what_the_api_gives_where_nothing_is_secret(fat):
    answer = fat("lookup")
    result = fatsqsh.lookup()
    assert answer.srun_args == result.srun_args
    assert answer.env | {OWN_LINE: "random"} == result.env | {OWN_LINE: "random"}
    assert [*answer.command, "a b"] == result.command(["a b"])


def test_json_leaves_secrets_for_the_job_to_inherit(fat):
    fat.recipe('[install]\npass-env = ["PIN"]')
    fat.write(".netrc", "machine files.invalid login me password CANARY-netrc\n").chmod(0o600)
    secrets = {
        "FATSQSH_TARBALL": "https://files.invalid/app.tgz?token=CANARY-query",
        "PIP_INDEX_URL": "https://me:CANARY-index@index.invalid/simple",
        "http_proxy": "me:CANARY-proxy@proxy.invalid:3128",
        "PIN": "CANA",
    }
    answer = fat("lookup", SLURM_EXPORT_ENV="OWN=CANARY-export", PIP_RETRIES=7, **secrets)
    options = dict(word.partition("=")[::2] for word in answer.srun_args)
    assert "CANA" not in answer.stdout
    assert b"CANA" not in carried_by(answer)
    assert b"PIP_RETRIES" in carried_by(answer)
    assert {"OWN", *secrets} <= set(options["--export"].split(","))


def carried_by(answer):
    return zlib.decompress(base64.b64decode(answer.env["FATSQSH_CARRIED_PART_1"]))


def test_a_job_that_has_not_inherited_a_secret_names_it(fat):
    fat.recipe('[install]\npass-env = ["PIN"]\nfinish = ["true"]')
    answer = fat("lookup", PIN="1234")
    job = fat.spawn(*answer.command, "true", **answer.env).wait()
    assert job.code == 1
    assert "export PIN" in job.stderr


def test_json_leaves_a_recipe_with_a_secret_for_the_job_to_read(fat):
    fat.recipe(f'{QUICK}[job-env]\nURL = "https://me:CANARY@files.invalid/"')
    show = ["sh", "-c", "echo $URL"]
    miss = fat("lookup")
    assert b"CANARY" not in carried_by(miss)
    assert "CANARY" in fat.spawn(*miss.command, *show, **miss.env).wait().stdout
    assert fat.spawn(*miss.command, *show, FATSQSH_RECIPE=None, **miss.env).wait().code == 1

    hit = fat.built()
    assert "CANARY" not in hit.stdout
    started = fat.spawn(*hit.command, "true", **hit.env).wait()
    assert started.code != 0
    assert "FATSQSH_SCRIPT" in started.stderr


def test_importing_the_package_loads_next_to_nothing(fat):
    script = "import sys, fatsqsh; print(*sys.modules)"
    loaded = fat.spawn(sys.executable, "-c", script).wait().stdout.split()
    assert "fatsqsh" in loaded
    assert not {"fatsqsh.api", "typer"} & set(loaded)


def test_every_exported_name_exists():
    assert [name for name in fatsqsh.__all__ if not hasattr(fatsqsh, name)] == []
