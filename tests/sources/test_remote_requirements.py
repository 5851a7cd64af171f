"""Requirements at git tags and release URLs: their layers, and their tokens."""

import threading

import pytest

from tests.support.artifacts import PACKAGES, developer_base, read, wheel
from tests.support.driver import FALLBACK
from tests.support.git import Repository, basic
from tests.support.marks import first_is_quick
from tests.support.projects import BACKEND, static_project

# strace records the arguments of every program, which any user can see in `ps`.
TRACE = ["strace", "-f", "--seccomp-bpf", "-e", "execve", "-s", "9999", "-o", "arguments"]
SECRETS = '[install]\nsecrets = ["TOKEN"]\n'


@pytest.fixture
def repository(fat, web):
    fat.env["FATSQSH_BASE"] = developer_base()
    web.put(*BACKEND)
    repository = Repository(web, fat.tmp_dir / "git")
    repository.commit("1.0", tag="v1")
    return repository


def next_commit(fat, **options):
    fat.tarball({"note": str(len(fat.calls))})
    return fat.built(**options)


def assert_no_token(fat):
    for call in fat.calls:
        assert "CANARY" not in call.stdout + call.stderr
    assert fat.spawn("grep", "-rsl", "CANARY", "cache", "arguments").wait().stdout == ""


@pytest.mark.parametrize(
    "installer, login, sent",
    [("pip", "${TOKEN}", "{}:"), ("uv", "me:${TOKEN}", "me:{}")],
)
@pytest.mark.stress
def test_a_tag_counts_by_its_commit_and_not_by_the_token(fat, repository, installer, login, sent):
    repository.logins = [sent.format("CANARY-1"), sent.format("CANARY-2")]
    url = repository.url.replace("//", f"//{login}@")
    fat.recipe(f'{SECRETS}installer = "{installer}"\n[[step]]\npackages = ["lib @ git+{url}@v1"]')
    answer = next_commit(fat, TOKEN="CANARY-1", prefix=TRACE)
    assert "git-remote-http" in (fat.tmp_dir / "arguments").read_text()
    assert repository.url in read(answer.image, f"{PACKAGES}/lib-1.0.dist-info/direct_url.json")

    repository.commit("1.1", tag="other")
    assert fat.reused(next_commit(fat, TOKEN="CANARY-2")) == {"step 1": True}

    repository.commit("2.0", tag="v1")
    answer = next_commit(fat, TOKEN="CANARY-2")
    assert f"step 1 runs again: git+{repository.url}@v1 changed" in answer.stderr
    assert fat.manifest(answer)["packages"]["lib"] == "2.0"
    show = ["python3", "-c", "import lib; print(lib.VERSION)"]
    assert fat(*FALLBACK, *show, TOKEN="CANARY-2").stdout == "2.0\n"
    assert_no_token(fat)


def test_a_steps_own_git_takes_a_token_from_its_environment(fat, repository):
    repository.logins = ["x-access-token:CANARY-1"]
    fat.recipe(f"""{SECRETS}
        [[step]]
        run = ["git clone {repository.url} /opt/lib"]
        [step.env]
        GIT_CONFIG_COUNT = "1"
        GIT_CONFIG_KEY_0 = "credential.{repository.url.removesuffix("/lib/.git")}.helper"
        GIT_CONFIG_VALUE_0 = '!echo username=x-access-token; echo "password=$TOKEN"; :'""")
    assert read(fat.built(TOKEN="CANARY-1", prefix=TRACE).image, "opt/lib/lib.py")
    assert_no_token(fat)


@pytest.mark.parametrize(
    "installer, address",
    [("pip", "{host}/${{TOKEN}}/{name}?key=${{TOKEN}}"), ("uv", "me:${{TOKEN}}@{host}/{name}")],
)
@pytest.mark.stress
def test_a_release_counts_by_its_etag_and_not_by_the_token(fat, web, installer, address):
    name, data = wheel("lib")
    web.put(name, data)

    def with_a_token_only(handler):
        logins = [basic("me:CANARY-1"), basic("me:CANARY-2")]
        if "CANARY" in handler.path or handler.headers["Authorization"] in logins:
            handler.send_file(web.directory / name)
        else:
            handler.send(401, b"")

    web.tricks[name] = with_a_token_only
    url = "http://" + address.format(host=web.url.removeprefix("http://"), name=name)
    fat.recipe(f'{SECRETS}installer = "{installer}"\n[[step]]\npackages = ["lib @ {url}"]')
    next_commit(fat, TOKEN="CANARY-1")
    assert fat.reused(next_commit(fat, TOKEN="CANARY-2")) == {"step 1": True}

    web.put(*wheel("lib", code="FIXED = True"))
    answer = next_commit(fat, TOKEN="CANARY-2")
    assert "step 1 runs again: http://" in answer.stderr
    assert "FIXED" in read(answer.image, f"{PACKAGES}/lib/__init__.py")
    assert_no_token(fat)


def test_a_url_that_gave_the_build_no_answer_is_asked_again(fat, web):
    name, data = wheel("lib")
    has_ended = threading.Event()

    def silent_to_questions(handler):
        if "Range" in handler.headers:
            has_ended.wait()
        handler.send(200, data, {"Content-Type": "application/zip"})

    web.tricks[name] = silent_to_questions
    fat.recipe(f'[[step]]\npackages = ["{web.url}/{name}"]')
    answer = fat("build", "--network-timeout=2s")
    has_ended.set()
    assert "not sharing step 1 or what follows it: cannot ask whether" in answer.stderr
    assert fat.manifest(answer)["packages"]["lib"] == "1.0"
    assert not list(fat.cache.glob("deps/*"))

    web.tricks.clear()
    web.put(*wheel("lib", code="FIXED = True"))
    assert fat("lookup").status == "miss"
    assert fat("lookup", "--offline").status == "hit"  # nobody has seen two versions of it


def test_a_url_without_an_etag_or_a_date_counts_by_its_contents(fat, web):
    name, data = wheel("lib")
    web.tricks[name] = lambda handler: handler.send(200, data, {"Content-Type": "application/zip"})
    fat.recipe(f'[[step]]\npackages = ["{web.url}/{name}"]')
    assert fat.reused(fat.built()) == {"step 1": False}
    answer = fat("lookup")
    assert answer.status == "hit"
    assert "#sha256=" in answer.stderr

    _, data = wheel("lib", code="FIXED = True")
    answer = fat("lookup")
    assert answer.status == "miss"
    assert f"{name} has changed" in answer.stderr


def test_a_url_in_the_source_is_asked_again_unless_it_spells_out_a_secret(fat, web):
    url = web.put(*wheel("lib"))
    fat.recipe(None)
    fat.tarball({"requirements.txt": f"{url}?token=CANARY-literal"})
    refusal = fat.fallback("secret")
    assert "${NAME}" in refusal.reason
    assert "CANARY" not in refusal.stderr

    fat.recipe('[install]\npass-env = ["BRANCH"]')
    fat.env["BRANCH"] = "release-1.2"
    fat.tarball({"requirements.txt": f"{url.replace('//', '//reader@')}?ref=release-1.2"})
    fat.built()
    web.put(*wheel("lib", code="FIXED = True"))
    assert fat("lookup").status == "miss"


SHOW_LIB = ["python3", "-c", "import lib; print(lib.VERSION)"]


@pytest.mark.parametrize(
    "where", first_is_quick(["option", "file with a token", "step without a layer"])
)
def test_build_asks_whether_a_branch_has_moved(fat, web, repository, where):
    fat.env["FATSQSH_LAYERED"] = "1"
    line = f"lib @ git+{repository.url}@main"
    if where == "option":
        fat.env["FATSQSH_PACKAGE"] = f"'{line}'"
    elif where == "file with a token":
        repository.logins = ["CANARY-1:"]
        fat.env["TOKEN"] = "CANARY-1"
        fat.recipe(SECRETS)
        fat.tarball({"requirements.txt": line.replace("//", "//${TOKEN}@")})
    else:
        fat.recipe(f'[install]\npackages = ["-r {web.put("more.txt", b"left")}", "{line}"]')
    key = fat.built().key
    assert fat("build").status == "hit"
    repository.commit("2.0", tag="v2")
    assert fat("explain").state == "stale"

    answer = web.tricks["refs"]
    web.tricks["refs"] = lambda handler: handler.send(403, b"")
    assert fat("explain").state == "stale"  # silence does not undo what has been seen
    web.tricks["refs"] = answer
    job = fat("run", "--strict", "--", *SHOW_LIB)
    assert job.stdout == "2.0\n", job
    assert f"git+{repository.url}@main has changed since {key} was built" in job.stderr
    web.tricks["refs"] = lambda handler: handler.send(403, b"")
    assert fat("build").status == "hit"
    assert_no_token(fat)


@pytest.mark.stress
def test_a_fork_in_git_replaces_the_bases_package_of_its_version(fat, repository):
    fat.env["FATSQSH_LAYERED"] = "1"
    fat.recipe(
        f'[[step]]\npackages = ["lib"]\n[[step]]\npackages = ["lib @ git+{repository.url}@main"]'
    )
    fat.write("site/lib-1.0-py3-none-any.whl", wheel("lib")[1])
    show = ["python3", "-c", "import lib; print(lib.__file__)"]
    assert fat("run", "--strict", "--", *show).stdout == f"/{PACKAGES}/lib.py\n"


@pytest.mark.parametrize("line", first_is_quick(["native @ URL", "native"]))
def test_a_kept_wheel_is_of_the_file_that_is_there_now(fat, web, line):
    web.put(*BACKEND)
    for code in ("# old", "# new"):
        files = static_project("native-1.0", name="native") | {"native-1.0/native.py": code}
        url = web.put("native-1.0.tar.gz", files)
        fat.recipe(f'[install]\npackages = ["{line.replace("URL", url)}"]')
        fat.age(2)
        assert read(next_commit(fat).image, f"{PACKAGES}/native.py") == code
