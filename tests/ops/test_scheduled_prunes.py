"""The files with which cron and systemd run `prune`."""

import re
import shutil

import pytest

from tests.support.driver import REPOSITORY


@pytest.mark.parametrize(
    "file, start", [("crontab", "17 * * * * "), ("fatsqsh-prune.service", "ExecStart=")]
)
def test_prune_as_cron_and_systemd_run_it(fat, copy_of_built, file, start):
    copy_of_built()
    fat.age(8)
    text = (REPOSITORY / "scripts/cron" / file).read_text()
    text = text.replace("/scratch/fat", str(fat.cache))
    text = text.replace("/opt/fatsqsh/bin", fat.program[0].removesuffix("/fatsqsh"))
    text = text.replace("free 10", "free 0")  # this disk may have less than 10% free
    command = text.partition(start)[2].splitlines()[0]
    # systemd and cron each have their own way to escape a percent sign.
    command = command.replace("%%", "%").replace("\\%", "%")
    variables = re.findall(r"^[A-Z_]+=.*", text, re.MULTILINE)
    calls = [fat.spawn("env", "-i", *variables, "/bin/sh", "-c", command) for _ in range(2)]
    for call in calls:
        assert call.wait().code == 0
        assert call.stdout == ""
        assert call.stderr == ""
    assert fat.files() == []


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(fat):
    for unit in (REPOSITORY / "scripts/cron").glob("fatsqsh-prune.*"):
        fat.write(unit.name, unit.read_text().replace("/opt/fatsqsh/bin/fatsqsh", fat.program[0]))
    done = fat.spawn(
        "systemd-analyze", "verify", "./fatsqsh-prune.timer", "./fatsqsh-prune.service"
    ).wait()
    assert done.code == 0
    assert "fatsqsh" not in done.stderr
