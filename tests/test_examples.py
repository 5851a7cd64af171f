"""The TensorRT-LLM and extension examples, with real tools and small stand-in packages."""

import shutil

import pytest

from tests.support.artifacts import PACKAGES, developer_base, wheel
from tests.support.driver import BUILDS_ON_NODE, FALLBACK, REPOSITORY
from tests.support.git import Repository
from tests.support.projects import BACKEND

EXAMPLES = REPOSITORY / "examples"
LIST = "python3 -m pip list --format=freeze --disable-pip-version-check"
INSTALL_MAMBA = """
echo "int jobs(void) { return $MAX_JOBS; }" | tcc -shared -o /usr/local/lib/scan.so -
python3 -m pip install --no-deps mamba_ssm
"""


def on_hit_and_fallback(fat, script):
    """What the script prints, which must be the same in both."""
    hit = fat("run", "--strict", "--", "sh", "-ec", script)
    assert hit.code == 0, hit
    fallback = fat(*FALLBACK, "sh", "-ec", script)
    assert BUILDS_ON_NODE in fallback.stderr
    assert fallback.stdout == hit.stdout, fallback
    return hit.stdout.splitlines()


@pytest.fixture
def tensorrt_llm(fat, web):
    """Returns a function that makes a commit."""
    web.put(*BACKEND)
    web.put(*wheel("ray", "2.55.1", requires=["left ; extra == 'default'"]))
    web.put(*wheel("grpcio", "1.0"))
    web.put(*wheel("grpcio", "2.0"))
    web.put(*wheel("mamba_ssm", requires=["absent"]))
    repository = Repository(web, fat.tmp_dir / "git")
    repository.commit("1.0", tag="v1")
    repository.logins = ["x-access-token:CANARY-token"]
    private = f"lib @ git+{repository.url}@{repository.head()}"

    recipe = (EXAMPLES / "tensorrt-llm/recipe.toml").read_text()
    fat.recipe(recipe.replace("https://github.com", web.url))
    fat.env["FATSQSH_BASE"] = developer_base()
    fat.env["FATSQSH_PROFILE"] = "ray"
    fat.env["GITHUB_CLONE_TOKEN"] = "CANARY-token"

    def commit(version):
        name, data = wheel("tensorrt_llm", version, requires=["absent"])
        source = {
            "constraints.txt": "right<2",
            "requirements.txt": f"-c constraints.txt\nright\n{private}",
            "requirements-dev.txt": "-r requirements.txt\ngrpcio==2.0",
            "requirements-grpc-smg.txt": "grpcio==1.0",
            "jenkins/scripts/install_mamba.sh": INSTALL_MAMBA,
            "tests/test_llm.py": f"print('tests of {version}')",
        }
        files = {f"TensorRT-LLM/src/{path}": text for path, text in source.items()}
        fat.tarball(files | {f"TensorRT-LLM/{name}": data})

    return commit


@pytest.mark.stress
def test_tensorrt_llm(fat, tensorrt_llm):
    tensorrt_llm("1.0")
    fat.built()
    tensorrt_llm("1.1")
    answer = fat.built()
    steps = ["setup", *(f"step {number}" for number in range(1, 5))]
    assert fat.reused(answer) == dict.fromkeys(steps, True), answer

    script = f"""{LIST}
        python3 /tmp/TensorRT-LLM/src/tests/test_llm.py
        python3 -c 'import ctypes; print("jobs", ctypes.CDLL("/usr/local/lib/scan.so").jobs())'
    """
    lines = set(on_hit_and_fallback(fat, script))
    assert lines >= {"ray==2.55.1", "left==1.0", "mamba_ssm==1.0", "lib==1.0"}
    assert lines >= {"right==1.0", "grpcio==1.0"}  # the later call wins
    assert lines >= {"tensorrt_llm==1.1", "tests of 1.1", "jobs 8"}


@pytest.fixture
def base_with_numpy(fat, web):
    """Its NumPy has a header. The one on the index has none, so nothing compiles against that."""
    web.put(*wheel("numpy", code="def get_include(): return __path__[0] + '/include'"))
    include = f"/{PACKAGES}/numpy/include/numpy"
    fat.recipe(f"""[install]
        packages = ["numpy"]
        finish = [
            "mkdir -p {include}",
            "echo '#define NPY_ABI_VERSION 0x77' > {include}/numpyconfig.h",
            "echo CC=tcc >> /etc/environment",
            "echo 'LDSHARED=tcc -shared' >> /etc/environment",
        ]""")
    image = fat.built(FATSQSH_BASE=developer_base()).image
    fat.env["FATSQSH_BASE"] = shutil.copy(image, fat.tmp_dir / "numpy.sqsh")


@pytest.mark.stress
def test_extension(fat, web, base_with_numpy):
    web.put(*wheel("einops"))
    web.put(*wheel("pytest"))
    checkout = shutil.copytree(EXAMPLES / "extension", fat.tmp_dir / "checkout")
    fat.env["FATSQSH_RECIPE"] = checkout / "recipe.toml"
    fat.env["FATSQSH_SOURCE"] = checkout
    fat.env["FATSQSH_TARBALL"] = None
    fat.built()
    module = checkout / "native/__init__.py"
    module.write_text(module.read_text().replace("compiled", "built"))
    answer = fat.built()
    assert fat.reused(answer) == {"step 1": True}, answer

    script = f"{LIST}; cd /; python3 -c 'import native; print(native.describe(), native.__path__)'"
    lines = set(fat("run", "--strict", "--", "sh", "-ec", script).stdout.splitlines())
    assert lines >= {"native==1.0", "einops==1.0", "pytest==1.0"}
    assert "built for NumPy's ABI 0x77 ['/opt/src/native']" in lines
