"""`fatsqsh run`: what reaches the command, and where it starts."""

import signal

import pytest

from tests.support.checkouts import Checkout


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


def test_chdir_names_a_directory_of_the_checkout_or_of_its_copy(fat):
    checkout = Checkout(fat, {"App/note": "one"}).use(live=None)
    where = [f"--chdir={checkout.path}/App", "--", "sh", "-c", "pwd"]
    assert fat("run", *where).stdout == f"{checkout.path}/App\n"
    assert fat("run", "--no-live", *where).stdout == "/opt/src/App\n"


@pytest.mark.parametrize("source", ["tarball", "copy", "live"])
def test_chdir_is_honoured_or_refused(fat, web, source):
    run = ["run"]
    if source != "tarball":
        Checkout(fat, {"requirements.txt": "left"}).use()
        fat.recipe(None)
        run.append("--live" if source == "live" else "--no-live")
    assert fat(*run, "--chdir=/usr/lib", "--", "sh", "-c", "pwd").stdout == "/usr/lib\n"
    mistyped = fat(*run, "--chdir=/no/such/place", "--", "sh", "-c", "pwd")
    assert (mistyped.code != 0, mistyped.stdout) == (True, "")
    assert "/no/such/place" in mistyped.stderr
