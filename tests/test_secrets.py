"""Each secret has a marker, and no marker may turn up where other users can read it."""

import json

import pytest

from scripts.server import Handler
from tests.support.artifacts import project, tarball, wheel
from tests.support.marks import first_is_quick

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


@pytest.mark.parametrize(
    "outcome", first_is_quick(["built", "pip fails", "404", "fallback installs"])
)
def test_no_secret_is_printed_stored_or_passed_as_an_argument(fat, web, runtime, outcome):
    def as_a_proxy(handler):
        handler.path = handler.path.removeprefix("http://index.invalid")
        Handler.do_GET(handler)

    web.tricks["*"] = as_a_proxy
    web.put("built-1.0.tar.gz", tarball(SOURCE))
    web.put("app.tar.gz", project(requirements="absent" if outcome == "pip fails" else "built"))
    fat.recipe('[install]\npass-env = ["TOKEN"]\nfinish = ["env; cat $NETRC"]')
    fat.write(".netrc", "machine index.invalid login me password CANARY-netrc\n").chmod(0o600)
    name = "none" if outcome == "404" else "app.tar.gz"
    fat.env |= {
        "FATSQSH_TARBALL": f"http://me:CANARY-password@index.invalid/{name}?token=CANARY-query",
        "PIP_INDEX_URL": "http://me:CANARY-index@index.invalid/simple/",
        "PIP_TRUSTED_HOST": "index.invalid",
        "http_proxy": web.url.replace("//", "//me:CANARY-proxy@"),
        "TOKEN": "CANARY-passed",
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
        assert "CANARY-" not in call.stdout
        assert "CANARY-" not in call.stderr
    assert "execve" in (fat.tmp_dir / "arguments").read_text()
    assert fat.spawn("grep", "-rs", "CANARY-", "cache", "arguments").wait().stdout == ""


def test_a_remembered_failure_masks_a_url_in_the_recipe(fat):
    fat.recipe('[install]\nsetup = ["false https://me:CANARY-1@files.invalid/a?token=CANARY-2"]')
    assert "files.invalid" in fat.fallback("recipe").reason
    assert list(fat.cache.glob("logs/*.failed"))
    assert fat.spawn("grep", "-r", "CANARY-", "cache").wait().code == 1


def printed_by(fat, how):
    """All that a build logs, or all that a job which fell back prints."""
    if how == "fallback":
        call = fat("run", "--verbose", "--cache-dir", "/proc/none", "--", "true")
        return call.stdout + call.stderr
    answer = fat("build")
    return answer.stderr + fat.text("show", answer.key, "--log").stdout


@pytest.mark.parametrize("how", ["build", "fallback"])
def test_a_step_cannot_print_a_secret_in_any_usual_spelling(fat, how):
    script = """
        set -x; : "$KEY" "$PIN"; bash -xc ': "$KEY"; export -p'; sh -c 'export -p'; set +x
        printf %.7s "$KEY"; sleep 0.1; echo "${KEY#*-}"
        echo "$PIP_FIND_LINKS" "${PIP_FIND_LINKS#*=}" "$https_proxy" "an ordinary line"
        python3 -c 'import json, os; print(os.environ, json.dumps(dict(os.environ)))'
        false https://files.invalid/a?token=CANARY-recipe
    """
    fat.recipe(f'[install]\npass-env = ["KEY", "PIN"]\nsetup = [{json.dumps(script)}]')
    fat.env |= {
        "KEY": 'CANARY-it\'s\nCANARY-"two" $\\',
        "PIN": "Zq1\nZq2\nZq3",
        "PIP_FIND_LINKS": "https://files.invalid/?token=CANARY-query",
        "https_proxy": "me:CANARY-proxy@proxy.invalid:3128",
    }
    printed = printed_by(fat, how)
    assert "?token=*** *** ***@proxy.invalid:3128 an ordinary line" in printed
    assert "failed with status 1" in printed
    assert "CANARY-" not in printed
    assert "Zq" not in printed
    assert fat.spawn("grep", "-rsE", "CANARY-|Zq1", "cache/logs").wait().stdout == ""


def test_a_secret_that_is_also_the_name_of_a_step_hides_no_step(fat):
    fat.recipe('[install]\npass-env = ["WORD"]\nfinish = ["true"]')
    assert "finish" in fat("show", fat.built(WORD="finish").key).steps
