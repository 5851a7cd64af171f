"""No program that fatsqsh has started outlives it."""

import signal
import sys

import pytest

from tests.support.driver import wait_until


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_children_and_the_daemons(fat, sandbox, runtime, number):
    daemon = "import os; os.fork() or os.setsid() or os.system('sleep 999')"
    fat.recipe(f'[install]\nfinish = ["""python3 -c "{daemon}"; echo begun; sleep 999"""]')
    call = fat.start("build")
    wait_until(lambda: any(" begun" in log.read_text() for log in fat.cache.glob("logs/*")))
    call.signal(number)
    call.wait()
    sandbox.wait_until_empty()
    if number == signal.SIGKILL:
        assert list(fat.work.iterdir())
        fat("prune")
    assert not list(fat.work.iterdir())
    assert not [name for name in fat.files() if "tmp/" in name or "claim" in name]


def test_what_a_finished_program_left_running_ends_with_a_killed_caller(fat, sandbox):
    caller = """import os, signal
from fatsqsh.core.process import spawn
with spawn(["sh", "-c", "sleep 999 &"]) as child:
    child.process.wait()
    os.kill(os.getpid(), signal.SIGKILL)"""
    assert fat.spawn(sys.executable, "-c", caller).wait().code == -signal.SIGKILL
    sandbox.wait_until_empty()
