"""Real packages over a base's own: the image has what plain pip gives."""

import pytest

from tests.support import real
from tests.support.artifacts import PACKAGES, changed_base

pytestmark = pytest.mark.stress


# Prints the versions that are imported, and a hash of the files that pip's records list.
DESCRIBE = """
import hashlib, importlib.metadata, pathlib, subprocess, sysconfig, numpy, pandas
print(numpy.__version__, pandas.__version__, pandas.Series([1, 2]).sum())
print(subprocess.check_output(["python3", "-m", "pip", "--version"], text=True).split()[1])
site = pathlib.Path(sysconfig.get_path("purelib"))
for top in sorted(site.iterdir()):
    files = [path for path in sorted(top.rglob("*")) if path.is_file() and path.suffix != ".pyc"]
    digest = hashlib.sha1()
    for file in files:
        digest.update(bytes(file) + (b"" if file.name == "RECORD" else file.read_bytes()))
    print(top.name, digest.hexdigest())
"""
SHOW = ["python3", "-B", "-c", DESCRIBE]
UP = ["numpy==2.2.6", "pandas==2.2.3", "pip==24.2"]
DOWN = ["numpy==1.23.5", "pandas==1.5.2", "pip==22.3.1"]


def use(fat, installed_by):
    fat.recipe(None)
    fat.env |= {"FATSQSH_BASE": real.base(installed_by), "PIP_FIND_LINKS": real.WHEELS}


@pytest.mark.parametrize(
    "installed_by, lines",
    [
        pytest.param("pip", UP, id="pip-upgrade"),
        pytest.param("pip", DOWN, id="pip-downgrade"),
        pytest.param("dpkg", UP, id="dpkg-upgrade"),
        pytest.param("dpkg", DOWN, id="dpkg-downgrade"),
    ],
)
def test_other_versions_of_the_bases_packages(fat, installed_by, lines):
    use(fat, installed_by)
    fat.tarball({"requirements.txt": "\n".join(lines)})
    install = f"python3 -m pip install --no-compile {' '.join(lines)}"  # bytecode is not compared
    expected = real.with_plain_pip(installed_by, install, SHOW)
    numpy, pandas, pip = (line.partition("==")[2] for line in lines)
    assert expected.startswith(f"{numpy} {pandas} 3\n{pip}\n")
    hit = fat("run", "--strict", "--layered", "--", *SHOW)
    assert hit.stdout == expected, hit


def test_uv_upgrades_them_too(fat):
    use(fat, "pip")
    fat.recipe('[install]\ninstaller = "uv"')
    fat.tarball({"requirements.txt": "\n".join(UP)})
    job = fat("run", "--strict", "--", *SHOW)
    assert job.stdout.startswith("2.2.6 2.2.3 3\n24.2\n"), job


def test_a_difference_that_fails_is_followed_by_a_build_from_nothing(fat, web):
    """The difference removes the old pip, and has none left with which to add the new one."""
    only_in_site = f"mkdir -p {PACKAGES}; mv usr/lib/python3/dist-packages/pip* {PACKAGES}"
    fat.env["FATSQSH_BASE"] = changed_base(
        fat.env["FATSQSH_BASE"], fat.tmp_dir / "b.sqsh", only_in_site
    )
    real.base("dpkg")  # for its wheels
    fat.recipe(None)
    for version in ("24.2", "25.0"):
        fat.tarball({"requirements.txt": f"left\nright\npip=={version}"})
        answer = fat.built(PIP_FIND_LINKS=real.WHEELS, PATH="/usr/local/bin:/usr/bin")
        assert fat.manifest(answer)["packages"]["pip"] == version
    assert "installing everything, because the difference failed" in answer.stderr
