"""`debug`: a command or a shell in a build, as it stood when its step failed."""

import os
import pty
import select
import subprocess

import pytest

from tests.support.driver import PATIENCE
from tests.support.marks import first_is_quick

FAIL = "echo half > /made; echo scratch > /tmp/left; exit 3"
SHARED = '[[step]]\nrun = ["cat /proc/sys/kernel/random/uuid > /dependency"]\n'
RECIPES = {
    "layer": SHARED + f'[[step]]\nrun = ["{FAIL}"]\ninputs = ["App/note"]',
    "commit": f'finish = ["{FAIL}"]\n{SHARED}',
    "check": f'check = ["{FAIL}"]\n{SHARED}',
}
LOOK = "cat /made /tmp/left; echo $COLOUR; touch /mine; exit 7"


def failing(fat, stage):
    fat.recipe('[install]\nenv = { COLOUR = "it\'s red" }\n' + RECIPES[stage])


def debug(fat, *words, **env):
    return fat.text("debug", *words, **env)


@pytest.mark.parametrize("stage", first_is_quick(RECIPES))
def test_a_command_runs_where_the_step_failed(fat, runtime, stage):
    failing(fat, stage)
    assert "fatsqsh debug" in fat.fallback("recipe").stderr
    before = fat.files()
    done = debug(fat, "--", "sh", "-c", LOOK)
    assert done.stdout == "half\nscratch\nit's red\n", done
    assert done.code == 7
    assert FAIL in done.stderr
    assert "reusing the layer of step 1" in done.stderr
    assert fat.files() == before
    assert not list(fat.work.iterdir())


@pytest.mark.parametrize("words", [[], ["--layered"], ["--method=plain"]])
def test_it_has_the_steps_own_directory_and_variables_and_publishes_nothing(fat, words):
    look = "(pwd; ls App; unset TERM OLDPWD SHLVL; env)"
    fat.tarball({"App/note": "one", "App/other": "two"})
    step = f'[[step]]\nrun = ["{look} > /seen; false"]\ninputs = ["App/note"]\nenv = {{ A = "b" }}'
    fat.recipe(SHARED + step)
    done = debug(fat, *words, "--", "sh", "-c", f"{look}; echo ==; cat /seen")
    now, then = done.stdout.split("==\n")
    assert set(now.splitlines()) == set(then.splitlines())
    assert now.startswith("/opt/src\nnote\n")
    assert "A=b\n" in now
    assert fat.files() == []


def test_a_failed_installer_can_be_run_again(fat):
    fat.recipe('[install]\npackages = ["absent-package"]')
    done = debug(fat, "--", "sh", "/tmp/.fatsqsh/history")
    assert done.code == 1
    assert done.stderr.count("No matching distribution found for absent-package") == 2


def test_a_terminal_gets_a_shell_that_holds_up_no_builder(fat, runtime):
    failing(fat, "layer")
    ours, theirs = pty.openpty()
    env = {name: value for name, value in fat.env.items() if value}
    command = ["setsid", "--ctty", "--wait", *fat.program, "debug"]
    shell = subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs)

    def read_until(text):
        screen = b""
        while text not in screen:
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 4096)
        return screen

    try:
        assert b"tput" not in read_until(b"(debug) /opt/src # ")
        fat.fallback("recipe", "--lock-timeout=1s")
        os.write(ours, b"sh -c 'cat /made; exec sleep 999'\n")
        read_until(b"half\r\n")
        os.write(ours, b"\x03")
        read_until(b"(debug) /opt/src # ")
        os.write(ours, b"exit 5\n")
        assert shell.wait(PATIENCE) == 5
    finally:
        shell.kill()
        os.close(ours)
        os.close(theirs)


def test_a_build_that_does_not_fail_points_to_run(fat):
    done = debug(fat, "--", "echo", "ran")
    assert done.code == 1
    assert done.stdout == ""
    assert "every step succeeds" in done.stderr
    assert "fatsqsh run" in done.stderr
    key = fat.built().key
    assert f"{key} is built" in debug(fat).stderr


def test_a_failure_outside_the_steps_is_told(fat):
    fat.tarball(b"no archive")
    done = debug(fat)
    assert done.code == 1
    assert "no shell to open" in done.stderr
