"""Files as people save them give what the clean one gives, or a message that names the cause."""

import subprocess

import pytest

from fatsqsh.core.constants import MAX_MEMBERS, MAX_UNPACKED_SIZE
from fatsqsh.core.install import Install
from fatsqsh.plan.plan import Plan
from fatsqsh.sources.archives import unpack
from tests.support.artifacts import project, tarball, wheel

SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
}
RECIPE = '[install]\n# é\nfinish = ["""true\ntrue"""]\nsource-dir = "/src"\n'


@pytest.mark.parametrize("way", SAVED)
def test_a_recipe(fat, way):
    assert (
        fat("key", "--recipe", fat.write("saved", SAVED[way](RECIPE))).stdout
        == fat.text("key", "--recipe", fat.write("clean", RECIPE)).stdout
        != ""
    )


@pytest.mark.parametrize(
    "text, named",
    [
        (b'[install]\nsource_dir = "/src"', "did you mean 'source-dir'"),
        (b'[install]\npackages = "pytest"', 'a list of strings, like packages = ["'),
        ("[install]\n# é".encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_recipe_that_is_refused(fat, text, named):
    answer = fat("key", "--recipe", fat.write("saved", text))
    assert answer.code == 2
    assert named in answer.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_requirement_files(fat, web, installer):
    files = {"requirements.txt": SAVED["UTF-16"]("".join(f"-r {way}.txt\n" for way in SAVED))}
    for way, name in zip(SAVED, ("bom", "crlf", "wide", "tabs"), strict=True):
        web.put(*wheel(name))
        files[f"{way}.txt"] = SAVED[way](f"{name} == 1.0 # é\n")
    fat.tarball(files)
    fat.recipe(f'[install]\ninstaller = "{installer}"')
    answer = fat.built()
    assert {"bom", "crlf", "wide", "tabs"} < fat.manifest(answer)["packages"].keys()
    assert fat.manifest(answer)["layer"]


def plan_of(tmp_dir, name, data):
    (tmp_dir / name).write_bytes(data)
    unpack(tmp_dir / name, tmp_dir / f"{name}.d", MAX_UNPACKED_SIZE, MAX_MEMBERS)
    plan = Plan(tmp_dir / f"{name}.d", Install(), {})
    files = sorted(path.name for path in (tmp_dir / f"{name}.d").rglob("*") if path.is_file())
    identities = [step.inputs.identity for step in plan.steps() if step.inputs]
    return identities, [wheel.file_name for wheel in plan.wheels], files


@pytest.mark.parametrize(
    "data",
    [
        tarball({f"./{name}": content for name, content in project().items()}),
        tarball({name.removeprefix("App/"): content for name, content in project().items()}),
        tarball(
            project()
            | {
                "App/._app-1.0-py3-none-any.whl": b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X",
                "__MACOSX/requirements.txt": "x",
                ".DS_Store": "",
            }
        ),
        *(tarball(project(), compression) for compression in ("", "bz2", "xz")),
        subprocess.run(["zstd"], input=tarball(project(), ""), capture_output=True).stdout,
    ],
    ids=["./", "no top directory", "macOS", "plain", "bz2", "xz", "zst"],
)
def test_a_tarball_under_the_wrong_extension(tmp_dir, data):
    assert plan_of(tmp_dir, "app.zip", data) == plan_of(tmp_dir, "app.tar.gz", tarball(project()))


def test_an_escaped_wheel_name_and_a_url_with_a_line_end(fat, web):
    name, data = wheel("app", "1.0+cu12")
    fat.recipe(None)
    url = web.put("app.tar.gz", {name.replace("+", "%2B"): data})
    answer = fat.built("--tarball", url + "\r\n")
    assert fat.manifest(answer)["packages"]["app"] == "1.0+cu12"
    assert fat("lookup", "--tarball", url).status == "hit"
