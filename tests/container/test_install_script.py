"""The script that a job sources: when it installs, and what it says where it cannot."""

import pytest

from tests.support.artifacts import PRINT_VERSIONS, project, unpack


@pytest.mark.stress
def test_the_script_installs_where_the_marker_is_another_keys(fat, app, web):
    other = fat.built()
    url = web.put("second.tar.gz", project("2.0"))
    script = fat.write("install.sh", fat("install-script", "--tarball", url).stdout)
    assert "second.tar.gz" not in script.read_text()
    sourced = f". /install.sh && python3 -c '{PRINT_VERSIONS}'"
    mount = ["--mount", f"{script}:/install.sh"]
    variables = ["--env", f"FATSQSH_TARBALL={url}", "--env", "PIP_INDEX_URL"]
    command = f'[ "$FATSQSH_KEY" = {other.key} ] && {sourced}'
    job = fat("run", *mount, *variables, "--", "sh", "-c", command)
    assert job.stdout.startswith("2.0")


def test_the_script_names_the_flags_for_a_read_only_root(fat, tmp_dir, base):
    root = unpack(base, tmp_dir / "root")
    (root / "dev").mkdir()
    script = fat("install-script").stdout
    read_only = ["bwrap", "--unshare-user", "--ro-bind", root, "/", "--dev", "/dev"]
    done = fat.spawn(*read_only, "sh", "-c", f"{script}\nexit $?").wait()
    assert done.code == 1
    assert "--container-writable" in done.stderr


def test_the_install_script_leaves_room_in_a_variable(fat):
    """Job scripts keep it in one, and Linux limits that to 128 KiB."""
    assert len(fat("install-script").stdout) < 110_000
