"""list, show, diff, explain, stats, verify and doctor."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fatsqsh.cache import events
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.ops.doctor import lock_semantics
from tests.support.accounts import as_user
from tests.support.artifacts import project
from tests.support.driver import QUICK


def flip_a_byte(path, offset):
    path.chmod(0o644)
    with open(path, "r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)


@pytest.mark.stress
def test_list_show_and_diff(fat, web, app, base):
    first = fat.built()
    second = fat.built("--tarball", web.put("next.tar.gz", project("2.0", "extra", ["right<2"])))
    fat("pin", first.key[:6])
    running = fat.paused("^fchmod", "build", "--tarball-id", "third", SLURM_JOB_ID=41)
    listed = fat("list")
    assert [(one["key"], one["base"], one["pinned"]) for one in listed.images] == [
        (second.key, str(base), False),
        (first.key, str(base), True),
    ]
    assert [(one["host"], one["job"]) for one in listed.builds] == [(os.uname().nodename, "41")]
    table = fat.text("list").stdout
    for word in (first.key, "next.tar.gz", "pinned", "BUILDING", "41"):
        assert word in table
    running.resume()

    assert fat("show", first.image).packages["left"] == "1.0"
    shown = fat.text("show", first.key[:7]).stdout
    for word in (f"{web.url}/app.tar.gz", "tarball sha256", "requirements", "left "):
        assert word in shown
    assert "Successfully installed" in fat.text("show", first.key, "--log").stdout

    diff = fat("diff", first.key, second.key)
    changes = {
        "app": ("1.0", "2.0"),
        "extra": (None, "1.0"),
        "left": ("1.0", None),
        "right": ("2.0", "1.0"),
    }
    assert {one["name"]: (one["old"], one["new"]) for one in diff.packages} == changes
    assert [one["name"] for one in diff.inputs] == ["tarball", "tarball sha256"]
    assert "packages are the same" in fat.text("diff", first.key, first.key).stdout


def test_keys_that_are_unknown_ambiguous_or_not_keys(fat, base):
    fat.cache.mkdir()
    for key in ("aa" + "0" * 14, "ab" + "0" * 14):
        shutil.copy(base, fat.cache / f"fat-{key}.sqsh")
    for key, code, named in (
        ("a", 2, "begins 2 keys"),
        ("../x", 2, "not a key"),
        ("f", 1, "no image"),
    ):
        answer = fat("show", key)
        assert answer.code == code
        assert named in answer.stderr
    assert fat("show", "aa").size == base.stat().st_size
    assert "gone or damaged" in fat("diff", "aa", "ab").stderr


@pytest.mark.parametrize(
    "text", ["", "[]", '{"inputs": 1, "packages": [], "steps": null, "layer": 2}', "\0\xff"]
)
@pytest.mark.sampled
def test_every_operation_survives_a_damaged_manifest(fat, text):
    answer = fat.built()
    Path(answer.image).with_suffix(".json").write_text(text)
    for words in (
        ["list"],
        ["show", answer.key],
        ["stats"],
        ["verify", "--deep"],
        ["explain", "--arch=s390x"],
    ):
        assert fat.text(*words).code == 0


def test_operations_on_a_cache_that_does_not_exist(fat):
    for command in ("list", "stats", "verify", "prune", "explain"):
        done = fat(command)
        assert done.code == 0
        assert done.json
        assert "no cache" in done.stderr
    assert not fat.cache.exists()


def test_explain_names_the_input_that_differs(fat, base, tmp_dir):
    fat.recipe(QUICK + '[profiles.ray]\npackages = ["ray"]')
    key = fat.built().key
    fat.built("--tarball-id", "far", "--base", shutil.copy(base, tmp_dir / "far.sqsh"))
    assert fat("explain").state == "hit"

    def differences(*words):
        answer = fat("explain", *words)
        assert answer.state == "absent"
        assert answer.nearest["key"] == key
        return {one["name"]: one["new"] for one in answer.nearest["differences"]}

    assert differences("--arch", "s390x") == {"arch": "s390x"}
    assert differences("--base", "ubuntu") == {"base": "docker.io/library/ubuntu:latest"}
    assert differences("--tarball", "https://f.example/a?token=1") == {
        "tarball": "https://f.example/a?token=***"
    }
    assert differences("--profile", "ray") == {"profiles": ["ray"], "recipe packages": ["ray"]}
    fat.recipe(QUICK.replace('"]', '", "one more"]'))
    last_row = fat.text("explain").stdout.splitlines()[-1]
    assert last_row.split() == ["recipe", "finish", "-", "one", "more"]
    fat.recipe(QUICK)
    os.utime(fat.env["FATSQSH_TARBALL"])
    assert differences().keys() == {"tarball ctime", "tarball mtime"}


def test_explain_tells_what_became_of_the_key(fat, web):
    def state():
        answer = fat("explain")
        if answer.state != "damaged":
            assert answer.findings[0]["time"]
        return answer.state

    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/other": ""})
    key = fat.fallback("recipe").key
    assert state() == "failed"
    assert "No such file" in fat("show", key, "--log").log
    web.put("app.tar.gz", {"App/note": "one"})
    call = fat.paused("^fchmod", "build")
    assert state() == "building"
    image = Path(call.resume().image)
    web.put("app.tar.gz", {"App/note": "two"})
    assert state() == "stale"
    flip_a_byte(image, 0)
    assert state() == "damaged"
    image.unlink()
    assert state() == "purged"
    fat.built()
    fat.age(8, "[!0-9]*")
    fat.age(8, key)
    fat("prune")
    assert state() == "pruned"


def test_stats_count_each_job_once(fat):
    fat("lookup")
    answer = fat.built()
    fat("lookup", "--tarball-id", "other")
    fat.fallback("base", "--base", "/none.sqsh")
    for job in (1, 1, 2):
        fat("lookup", SLURM_JOB_ID=job, SLURM_GPUS_ON_NODE=8, SLURM_NNODES=900)
    stats = fat("stats")
    seconds = fat.manifest(answer)["install-seconds"]
    assert stats.hits == 3
    assert stats.misses == 1
    assert stats.builds == 1
    assert stats.fallbacks == {"base": 1}
    assert stats.seconds_saved == pytest.approx(2 * seconds)
    assert stats.gpu_hours_saved == pytest.approx(4 * seconds)  # each job has 7,200 GPUs
    assert stats.disk["image"] > Path(answer.image).stat().st_size
    assert "GPU-hours" in fat.text("stats").stdout


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics(fat):
    fat.built()
    fat.fallback("base", "--base", "/none.sqsh")
    text = fat("stats", "--format", "prometheus").stdout
    assert 'fatsqsh_fallbacks{cause="base"} 1' in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_counting_is_bounded_and_passes_over_damage(fat, monkeypatch):
    fat.write(
        "cache/stats/20000101.node.0.jsonl", 'torn {"ti\n{"time": "x", "event": [], "key": 1}\n'
    )
    monkeypatch.setattr(events, "LARGEST_FILE", 1000)
    for _ in range(100):
        events.record(Cache(fat.cache), Event.now(EventKind.MISS, "k"))
    assert 10 < fat("stats").misses < 30
    fat("prune")
    assert len(list(fat.cache.glob("stats/*"))) == 1


def test_counting_never_fails_a_job(fat):
    fat.write("cache/stats", "a file in the way")
    fat.built()
    assert fat("lookup").status == "hit"


@pytest.mark.parametrize(
    "pattern, offset", [("fat-*.sqsh", 8), ("fat-*.sqsh", 5_000_000), ("deps/*", 100)]
)
@pytest.mark.sampled
def test_verify_finds_one_wrong_bit_and_repairs(fat, pattern, offset):
    fat.recipe(QUICK + 'setup = ["echo x > /layer"]')
    Path(fat.built().image).with_suffix(".json").unlink()
    assert fat("verify", "--deep").code == 0
    (victim,) = fat.cache.glob(pattern)
    flip_a_byte(victim, offset)
    assert fat("verify").code == 0
    assert fat("verify", "--deep").code == 1
    assert victim.exists()
    assert "removed" in fat.text("verify", "--deep", "--repair").stdout
    assert not victim.exists()
    fat("build", "--strict")
    assert fat("verify", "--deep").code == 0


def test_verify_is_quick_to_find_an_image_that_was_cut_short(fat):
    image = Path(fat.built().image)
    image.chmod(0o644)
    for lost in (4096, 100_000):
        os.truncate(image, image.stat().st_size - lost)
        answer = fat("verify")
        assert answer.code == 1
        assert answer.checked[0]["state"] == "damaged"


def findings(answer):
    """Doctor's findings by their checks. Each that is not "ok" must come with a fix."""
    for finding in answer.findings:
        if finding["state"] != "ok":
            assert finding["fix"], finding
    return {finding["check"]: finding for finding in answer.findings}


def test_doctor_on_a_node_that_can_build(fat, runtime, users):
    answer = fat("doctor", prefix=as_user("first"))
    found = findings(answer)
    assert answer.code == 0
    assert fat.files() == []
    for check in (runtime, "FUSE", "overlay", "locks", "modes", "reflinks"):
        assert found[check]["state"] == "ok", found[check]


def test_doctor_names_each_fault(fat, sandbox):
    sandbox.mount("ramfs", fat.work)
    fat.cache.mkdir()
    fat.cache.chmod(0o1777)
    answer = fat("doctor", faults={"flock": "nothing"})
    found = findings(answer)
    assert "xattrs" in found["overlay"]["detail"]
    assert "2770" in found["modes"]["fix"]
    assert "does nothing" in found["locks"]["detail"]
    assert "localflock" in lock_semantics("lustre", ["rw", "localflock"])
    no_cache = fat("doctor", "--cache-dir", "/proc/none")
    assert findings(no_cache)["cache"]["state"] == "failure"
    assert no_cache.code == 1


def test_doctor_where_user_namespaces_are_forbidden(fat, runtime):
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"'
    answer = fat(
        "doctor", prefix=["unshare", "--user", "--map-root-user", "sh", "-c", forbid, "sh"]
    )
    assert answer.code == 1
    assert "max_user_namespaces" in findings(answer)["user namespaces"]["fix"]
    assert not answer.can_build
