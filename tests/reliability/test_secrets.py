"""Each secret has a marker, and no marker may turn up where other users can read it."""

import pytest

from scripts.server import Handler
from tests.support.artifacts import project, tarball, wheel

# To build a source package, pip starts another pip, and gives it the index as an argument.
PYPROJECT = """
[build-system]
requires = ["extra"]
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = f"""
def build_wheel(directory, *_, **__):
    name, data = {wheel("built")!r}
    with open(directory + "/" + name, "wb") as file:
        file.write(data)
    return name
"""
SOURCE = {"built-1.0/pyproject.toml": PYPROJECT, "built-1.0/backend.py": BACKEND}


@pytest.mark.parametrize("outcome", ["built", "pip fails", "404", "fallback installs"])
def test_no_secret_is_printed_stored_or_passed_as_an_argument(fat, web, runtime, outcome):
    def as_a_proxy(handler):
        handler.path = handler.path.removeprefix("http://index.invalid")
        Handler.do_GET(handler)

    web.tricks["*"] = as_a_proxy
    web.put("built-1.0.tar.gz", tarball(SOURCE))
    web.put("app.tar.gz", project(requirements="absent" if outcome == "pip fails" else "built"))
    fat.recipe('[install]\npass-env = ["TOKEN"]\nfinish = ["env; cat $NETRC"]')
    fat.write(".netrc", "machine index.invalid login me password MARKER-netrc\n").chmod(0o600)
    name = "none" if outcome == "404" else "app.tar.gz"
    fat.env |= {
        "FATSQSH_TARBALL": f"http://me:MARKER-password@index.invalid/{name}?token=MARKER-query",
        "PIP_INDEX_URL": "http://me:MARKER-index@index.invalid/simple/",
        "PIP_TRUSTED_HOST": "index.invalid",
        "http_proxy": web.url.replace("//", "//me:MARKER-proxy@"),
        "TOKEN": "MARKER-passed",
    }
    # strace records the arguments of every program, which any user can see in `ps`.
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "execve", "-s", "9999", "-o", "arguments"]
    if outcome == "fallback installs":
        fat.recipe(None)
        command = ["python3", "-c", "import built"]
        assert fat("run", "--cache-dir", "/proc/none", "--", *command, prefix=trace).code == 0
    else:
        answer = fat("build", prefix=trace)
        assert answer.skip_install == (outcome == "built"), answer
        if answer.skip_install:
            assert fat.spawn("unsquashfs", "-d", "cache/unpacked", answer.image).wait().code == 0
        fat("list")
        fat("explain")
        fat("show", answer.key)
        fat("show", answer.key, "--log")
        fat("install-script")
    for call in fat.calls:
        assert "MARKER-" not in call.stdout
        assert "MARKER-" not in call.stderr
    assert "execve" in (fat.tmp_dir / "arguments").read_text()
    assert fat.spawn("grep", "-rs", "MARKER-", "cache", "arguments").wait().stdout == ""


def test_a_remembered_failure_masks_a_url_in_the_recipe(fat):
    fat.recipe('[install]\nsetup = ["false https://me:MARKER-1@files.invalid/a?token=MARKER-2"]')
    assert "files.invalid" in fat.fallback("recipe").reason
    assert list(fat.cache.glob("logs/*.failed"))
    assert fat.spawn("grep", "-r", "MARKER-", "cache").wait().code == 1
