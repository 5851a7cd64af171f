"""`doctor` names each fault of a node, with its fix."""

import pytest

from fatsqsh.ops.doctor import lock_semantics
from fatsqsh.ops.doctor_node import CheckState, examine_linux
from tests.support.accounts import as_user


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
    fat.cache.chmod(0o777)
    answer = fat("doctor", faults={"flock": "nothing"})
    found = findings(answer)
    assert "xattrs" in found["overlay"]["detail"]
    assert "chmod 1777" in found["modes"]["fix"]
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


def test_doctor_names_the_lowest_version(fat):
    fat.fake("mksquashfs", "echo mksquashfs version 4.2")
    fat.fake("nsenter", "echo nsenter from util-linux 2.23.2")
    found = {finding["check"]: finding for finding in fat("doctor").findings}
    assert found["mksquashfs"]["state"] == "failure"
    assert "4.3 or later" in found["mksquashfs"]["fix"]
    assert found["nsenter"]["state"] == "warning"
    assert "2.26 or later" in found["nsenter"]["fix"]
    assert "Linux" in found


@pytest.mark.parametrize(
    "release, state",
    [
        ("2.6.32-754", CheckState.FAILURE),
        ("4.18.0-553.el8", CheckState.WARNING),
        ("5.14.0-427", CheckState.OK),
    ],
)
def test_doctor_judges_linux(release, state):
    assert examine_linux(release).state == state
