"""Small projects, and a build backend for them that needs nothing from an index but itself."""

import json

from tests.support.artifacts import wheel

_HOOKS = """
import json, os, zipfile

def _write(directory, payload):
    about = json.load(open("about.json"))
    info = "{name}-{version}.dist-info".format(**about)
    lines = ["Metadata-Version: 2.1", "Name: " + about["name"], "Version: " + about["version"]]
    lines += ["Provides-Extra: test"] + ["Requires-Dist: " + line for line in about["requires"]]
    lines += ["Requires-Dist: %s ; extra == 'test'" % line for line in about["test"]]
    files = dict(payload(about["name"]))
    files[info + "/METADATA"] = "\\n".join(lines) + "\\n"
    files[info + "/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[info + "/RECORD"] = "".join(name + ",,\\n" for name in [*files, info + "/RECORD"])
    name = "{name}-{version}-py3-none-any.whl".format(**about)
    with zipfile.ZipFile(os.path.join(directory, name), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return name

def build_wheel(directory, *_, **__):
    return _write(directory, lambda name: {name + ".py": open(name + ".py").read()})

def build_editable(directory, *_, **__):
    return _write(directory, lambda name: {name + ".pth": os.getcwd() + "\\n"})
"""
BACKEND = wheel("backend", code=_HOOKS)
_BUILD_SYSTEM = '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"\n'


def dynamic_project(directory, version="1.0", requires=(), test=(), name="app"):
    """The files of a project whose dependencies only its backend knows."""
    about = {"name": name, "version": version, "requires": requires, "test": test}
    return {
        f"{directory}/pyproject.toml": _BUILD_SYSTEM,
        f"{directory}/about.json": json.dumps(about),
        f"{directory}/{name}.py": f"VERSION = {version!r}\n",
    }


def static_project(directory, version="1.0", requires=(), test=(), name="app"):
    """The same, with its dependencies in pyproject.toml too."""
    files = dynamic_project(directory, version, requires, test, name)
    files[f"{directory}/pyproject.toml"] += f"""[project]
        name = "{name}"
        version = "{version}"
        dependencies = {json.dumps(requires)}
        optional-dependencies = {{ test = {json.dumps(test)} }}
        """
    return files
