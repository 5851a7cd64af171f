"""Records what buildah makes of the cases. It needs root, and buildah 1.43 or later."""

import json
import tempfile
from pathlib import Path

from scripts.buildah import Buildah
from tests.dockerfile.cases import BASE, CASES, SECRET
from tests.support import artifacts
from tests.support.dockerfiles import changes, listing, write_files
from tests.support.driver import DATA

EXPECTED = DATA / "built-by-buildah.json"
# buildah leaves the mount points of a RUN behind.
_ITS_OWN = ("dev", "proc", "sys", "run", "etc/hosts")


def result_of(buildah, case, context):
    write_files(context, {"Dockerfile": case.text, **case.files})
    secret = context.with_suffix(".secret")
    secret.write_text(SECRET)
    options = [f"--build-arg={word}" for word in case.build_args]
    options += [f"--target={case.target}", f"--secret=id=token,src={secret}"]
    buildah.build(context, "result", *options)
    config = json.loads(buildah("inspect", "--type=image", "result"))["Docker"]["config"]
    with buildah.mounted(BASE) as before, buildah.mounted("result") as after:
        files = changes(listing(before), listing(after))
    return {
        "files": {name: files[name] for name in files if name not in _ITS_OWN},
        "env": dict(line.partition("=")[::2] for line in config["Env"]),
        "directory": config["WorkingDir"] or "/",
        "entrypoint": config["Entrypoint"] or [],
        "command": config["Cmd"] or ([] if config["Entrypoint"] else ["/bin/sh"]),  # as in Enroot
    }


def main():
    with tempfile.TemporaryDirectory() as directory:
        buildah = Buildah(Path(directory))
        buildah.add_image(BASE, artifacts.slim_base())
        results = {
            name: result_of(buildah, case, Path(directory, f"context-{number}"))
            for number, (name, case) in enumerate(CASES.items())
        }
    EXPECTED.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
