"""Output and files without end are refused, or cut."""

import pytest

from fatsqsh.cache.catalog import text_of_log
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import read_small_file
from fatsqsh.core.report import END_KEPT, START_KEPT


@pytest.mark.stress
def test_a_build_that_prints_for_ever_is_refused_and_its_log_keeps_both_ends(fat):
    command = "echo the start; line=$(printf %09000d 0); while :; do echo $line; done"
    fat.recipe(f'[install]\nsetup = ["{command}"]')
    answer = fat.fallback("recipe")
    log = fat.text("show", answer.key, "--log").stdout
    assert "printed more than 256 MiB" in answer.reason
    assert "   the start\n" in log[:10_000]
    assert "lines left out" in log
    assert "printed more than" in log[-50_000:]
    assert len(log) < START_KEPT + END_KEPT + 10_000


def test_only_the_ends_of_an_earlier_releases_huge_log_are_read(tmp_dir):
    with open(tmp_dir / "log", "wb") as file:
        file.write(b"start")
        file.seek(1 << 30)
        file.write(b"end")
    text = text_of_log(tmp_dir / "log")
    assert text.startswith("start")
    assert text.endswith("end")
    assert len(text) < START_KEPT + END_KEPT + 200


def test_an_endless_file_is_refused():
    with pytest.raises(UsageError, match="1 MiB"):
        read_small_file("/dev/zero")
