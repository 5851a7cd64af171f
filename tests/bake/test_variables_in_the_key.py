"""A variable that decides what is installed counts in the key, and its login does not."""

import json

import pytest

from fatsqsh.bake.read_request import request_from
from fatsqsh.container.site import installer_variables
from fatsqsh.core import context
from fatsqsh.core.options import RequestOptions
from fatsqsh.core.passed_variables import CHOOSE_PACKAGES, CONNECTION
from fatsqsh.core.values import read_options
from fatsqsh.slurm.builder_job import builder_script
from tests.support.artifacts import PACKAGES, read, wheel
from tests.support.driver import PROGRAM, QUICK

INDEX = "https://index.invalid/whl"


@pytest.fixture
def request_with(fat):
    """A function that reads `fat`'s request in this process, with more variables."""

    def read_request(**variables):
        context.current().environ = fat.env | variables
        return request_from(read_options(RequestOptions, {}))

    del fat.env["PIP_NO_INDEX"]
    fat.recipe(QUICK + 'pass-env = ["ARCH_LIST", "NETRC", "https_proxy"]\nsecrets = ["TOKEN"]')
    with context.using(context.Context()):
        yield read_request


def test_each_value_that_decides_the_install_has_its_own_key(request_with):
    settings = [{}, {"ARCH_LIST": "8.0"}, {"ARCH_LIST": "9.0"}, {"ENROOT_LOGIN_SHELL": "n"}]
    for name in CHOOSE_PACKAGES:
        settings += [{name: f"{INDEX}/cu126"}, {name: f"{INDEX}/cu130"}]
    settings += [{"PIP_FIND_LINKS": f"{INDEX}?cuda={version}"} for version in (126, 130)]
    assert len({request_with(**variables).key for variables in settings}) == len(settings)


def test_logins_proxies_certificates_and_timeouts_do_not_count(request_with):
    plain = request_with(UV_INDEX=f"ours={INDEX}", UV_FIND_LINKS=f"{INDEX},{INDEX}")
    with_login = INDEX.replace("//", "//me:password@")
    other = request_with(
        UV_INDEX=f"ours={with_login}/",
        UV_FIND_LINKS=f"{INDEX}?access_token=1,{with_login}",
        **dict.fromkeys([*CONNECTION, "TOKEN", "NOT_IN_THE_RECIPE"], "1"),
    )
    assert other.key == plain.key


def test_a_request_without_such_variables_keeps_its_key(request_with):
    request = request_with(ARCH_LIST="", https_proxy="proxy.invalid")
    assert request.key == request._replace(variables=()).key
    assert "variables" not in request.inputs()


def test_the_users_environ_d_counts_as_the_callers_variables(fat, request_with):
    exported = request_with(PIP_INDEX_URL=INDEX, ARCH_LIST="9.0")
    fat.write(".config/enroot/environ.d/mine.env", f'PIP_INDEX_URL="{INDEX}"\nARCH_LIST=8.0\n')
    assert request_with(ARCH_LIST="9.0").key == exported.key != request_with().key


@pytest.mark.parametrize(
    "url",
    [
        "https://me:CANARY@index.invalid/",
        "https://me:CANARY/with-a-slash@index.invalid/",
        "https://me:CANARY@[index.invalid/",
        "https://index.invalid/?token=CANARY",
        "https://index.invalid/CANARY-as-a-part-of-the-path/simple",
        "https://index.invalid/CANARY-secret/simple",
    ],
)
def test_no_token_is_among_the_inputs_that_are_shown(request_with, url):
    request = request_with(PIP_INDEX_URL=url, ARCH_LIST="CANARY-value", TOKEN="CANARY-secret")
    assert "index.invalid" in request.inputs()["variables"]["PIP_INDEX_URL"]
    assert "CANARY" not in json.dumps(request.inputs()) + repr(request)


def test_explain_names_the_variables_that_differ(fat, small_base):
    fat.recipe(QUICK + 'pass-env = ["ARCH_LIST"]')
    old = fat.built(ARCH_LIST="8.0", PIP_EXTRA_INDEX_URL=f"{INDEX}/cu126")
    fat.env |= {"ARCH_LIST": "9.0", "PIP_EXTRA_INDEX_URL": f"{INDEX}/cu130"}
    assert fat("lookup").status == "miss"
    text = fat.text("explain", COLUMNS=200).stdout
    for expected in (old.key, "ARCH_LIST", "PIP_EXTRA_INDEX_URL", "cu126", "cu130"):
        assert expected in text


def test_a_builder_job_builds_with_its_submitters_values(fat, request_with):
    fat.cache.mkdir()
    finish = '["echo $ARCH_LIST,$OF_THE_NODE,$PIP_INDEX_URL >/note"]'
    fat.recipe(f'[install]\npass-env = ["ARCH_LIST", "OF_THE_NODE"]\nfinish = {finish}')
    only_on_the_login_node = fat.write(".config/enroot/environ.d/a.env", f"PIP_INDEX_URL={INDEX}")
    request = request_with(ARCH_LIST="9.0")
    only_on_the_login_node.unlink()
    log = fat.tmp_dir / "builder.log"
    job = builder_script(request, PROGRAM, log)
    ours = {name: value for name, value in job.environment.items() if name.startswith("FATSQSH_")}
    assert fat.shell(job.script, **ours, OF_THE_NODE="1").code == 0, log.read_text()
    hit = fat("lookup", "--strict", ARCH_LIST="9.0", PIP_INDEX_URL=INDEX)
    assert read(hit.image, "note").strip() == f"9.0,,{INDEX}"


def test_a_fallback_gets_the_values_in_the_key_on_a_node_without_enroot(fat):
    fat.write(".config/enroot/environ.d/mine.env", f"PIP_INDEX_URL={INDEX}\n")
    fat.recipe('[install]\nfinish = ["echo $PIP_INDEX_URL >/note"]')
    answer = fat("lookup", PATH="/nowhere")
    job = fat.spawn(*answer.command, "cat", "/note", HOME="/nowhere", **answer.env).wait()
    assert job.stdout == f"{INDEX}\n", job


def test_a_directory_of_wheels_counts_by_the_packages_in_it(fat):
    def offer(mark):
        name, data = wheel("framework", code=f"MARK = {mark!r}")
        fat.write(f"wheels/{name}", data)

    fat.recipe('[install]\npackages = ["framework"]')
    offer("cu126")
    first = fat.built(PIP_FIND_LINKS="wheels")
    fat.write("wheels/job.log", "not a package")
    assert fat("lookup", PIP_FIND_LINKS=fat.tmp_dir / "wheels").image == first.image
    offer("cu130")
    second = fat.built(PIP_FIND_LINKS="wheels")
    assert "cu130" in read(second.image, f"{PACKAGES}/framework/__init__.py")
    assert "PIP_FIND_LINKS changed" in second.stderr


def test_a_passed_variable_that_the_caller_lacks_is_the_sites(fat, request_with):
    site = fat.write("site/environ.d/a.env", "ARCH_LIST=9.0\n").parents[1]
    request = request_with(ENROOT_SYSCONF_PATH=str(site))
    assert installer_variables(["ARCH_LIST"], request.variables)["ARCH_LIST"] == "9.0"


def test_an_index_that_only_enroots_configuration_leads_to_builds_nothing(fat, small_base):
    mine = fat.write("elsewhere/environ.d/a.env", f"PIP_INDEX_URL={INDEX}\n").parents[1]
    configuration = fat.write("enroot.conf", f"ENROOT_CONFIG_PATH {mine}\n")
    fat.fake("enroot", f'config::init "{configuration}"')
    assert f"export ENROOT_CONFIG_PATH={mine}" in fat.fallback("runtime").reason
    fat.built(ENROOT_CONFIG_PATH=mine)
