"""`explain`: why a request misses."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.checkouts import Checkout
from tests.support.damage import flip_a_byte
from tests.support.driver import QUICK


def test_explain_names_the_input_that_differs(fat, no_container, base, tmp_dir):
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


@pytest.mark.parametrize("with_git", [True, False])
def test_explain_names_the_files_of_a_checkout_that_changed(fat, with_git):
    checkout = Checkout(fat, {"App/note": "one", "same": "", "dirty": "1", "reverted": "1"}).use()
    checkout.write({"dirty": "2", "reverted": "2", "removed": ""})
    if not with_git:
        shutil.rmtree(checkout.path / ".git")
    fat.built("--layered")
    checkout.write({"App/note": "two", "reverted": "1", "new": ""})
    (checkout.path / "removed").unlink()
    if with_git:
        checkout.commit()
    assert fat("explain").nearest["files"] == ["App/note", "new", "removed", "reverted"]
    assert fat.text("explain").stdout.endswith(
        ":\nFiles that differ: App/note, new, removed, reverted\n"
    )


def test_explain_takes_the_live_request_of_a_checkout_that_is_run_live(fat):
    checkout = Checkout(fat, {"App/note": "one", "train.py": ""}).use(live=None)
    fat.built("--layered")
    fat("run", "--", "true")
    checkout.write({"train.py": "edited"})
    assert [fat("explain", *words).state for words in ([], ["--no-live"])] == ["hit", "absent"]
    assert "live" in fat.text("list").stdout
    checkout.write({"App/note": "two"})
    assert "this is the live request" in fat("explain").stderr
