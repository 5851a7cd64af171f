"""What the image's Python has installed."""

from __future__ import annotations

import csv
import json
import subprocess
from contextlib import suppress
from pathlib import Path

from fatsqsh.guest.requirements import project_name


def distributions(env: dict[str, str]) -> list[Path]:
    """Their metadata, in the order of the job's sys.path."""
    ask = "import json, sys; print(); print(json.dumps(sys.path))"
    answer = subprocess.run(
        ["python3", "-c", ask], env=env, cwd="/", stdout=subprocess.PIPE, check=True
    ).stdout
    directories = [Path(entry) for entry in json.loads(answer.splitlines()[-1]) if entry]
    return [
        path
        for directory in directories
        if directory.is_dir()
        for path in sorted(directory.glob("*.*-info"))
    ]


def versions(env: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in distributions(env):
        for file in (path / "METADATA", path / "PKG-INFO", path):
            with suppress(OSError, KeyError), open(
                file, encoding="utf-8", errors="replace"
            ) as text:
                fields = dict(
                    line.strip().partition(": ")[::2]
                    for line in reversed(text.read(4096).splitlines())
                )
                found.setdefault(project_name(fields["Name"]), fields["Version"])
                break
    return dict(sorted(found.items()))


def records(env: dict[str, str]) -> set[tuple[Path, int]]:
    """Each distribution's list of files, with a time that changes when it is installed again."""
    paths = [path / "RECORD" for path in distributions(env)]
    return {(path, path.stat().st_mtime_ns) for path in paths if path.is_file()}


def compile_bytecode(changed: set[tuple[Path, int]], env: dict[str, str], workers: int) -> None:
    """Compile what was just installed. pip would use one core, and uv would go over the base's packages too."""
    sources = []
    for record, _ in sorted(changed):
        with open(record, encoding="utf-8", errors="surrogateescape", newline="") as file:
            rows = [row[0] for row in csv.reader(file) if row]
        sources += [
            str(record.parent.parent / row)
            for row in rows
            if row.endswith(".py") and not row.startswith("..")
        ]
    workers = min(workers, len(sources) // 50 + 1) if sources else 0
    shares = [Path(env["TMPDIR"], f"compile-{index}") for index in range(workers)]
    for index, share in enumerate(shares):
        share.write_text("\n".join(sources[index::workers]), "utf-8", "surrogateescape")
    command = ["python3", "-X", "utf8", "-W", "ignore", "-m", "compileall", "-f", "-qq", "-i"]
    for process in [subprocess.Popen([*command, str(share)], env=env, cwd="/") for share in shares]:
        process.wait()  # like pip, pass over files that do not compile


def forget_queries(changed: set[tuple[Path, int]]) -> None:
    """pip records the URL that a package came from without its password, but with its query, which may be a token."""
    for record, _ in changed:
        with suppress(OSError, ValueError, KeyError):
            path = record.with_name("direct_url.json")
            origin = json.loads(path.read_text("utf-8"))
            if "?" in origin["url"]:
                path.write_text(
                    json.dumps(dict(origin, url=origin["url"].partition("?")[0])), "utf-8"
                )
