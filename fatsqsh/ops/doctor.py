"""`fatsqsh doctor`: tests the cache, pyxis and the launchers, and adds doctor_node's checks."""

from __future__ import annotations

import fcntl
import os
import shlex
import stat
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.read_request import settings_from
from fatsqsh.cache.directory import Cache, time_limited
from fatsqsh.container.site import configuration_directories
from fatsqsh.core import process
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import file_system, is_local, remove
from fatsqsh.core.masking import mask_urls
from fatsqsh.core.options import SETTINGS
from fatsqsh.core.request import Launcher, Settings
from fatsqsh.core.values import Values
from fatsqsh.export.stubs import STUB_RECORD
from fatsqsh.ops.doctor_node import OVERLAY, CheckState, Finding, examine_node, room
from fatsqsh.slurm.control import configuration
from fatsqsh.slurm.site import Plugin, find_pyxis
from fatsqsh.squashfs.copy import reflink
from fatsqsh.squashfs.superblock import PAGE

_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_LOCAL_LOCKS_BY_DEFAULT = ("gpfs", "beegfs", "fuse")

_LAUNCHERS = "launchers"


class SettingInUse(NamedTuple):
    name: str
    value: str
    origin: str  # a flag, a variable or a file


class Diagnosis(NamedTuple):
    findings: list[Finding]
    settings: list[SettingInUse]

    @property
    def can_build(self) -> bool:
        return all(finding.state != CheckState.FAILURE for finding in self.findings)


def diagnose(values: Values) -> Diagnosis:
    settings = settings_from(values)
    node_findings = list(examine_node(settings))
    cache_findings = _examine_cache(settings)
    pyxis_finding, pyxis = _examine_pyxis()
    launchers_finding = _examine_launchers(node_findings, has_pyxis=pyxis is not None)
    hook_finding = _examine_hook(values.launcher)
    if pyxis and values.launcher is Launcher.HOOK and hook_finding.state is CheckState.OK:
        pyxis_finding = Finding("pyxis", CheckState.OK, "it gets stubs, which the hook mounts")
    for_pyxis = [pyxis_finding, hook_finding, _examine_importer(pyxis)]
    return Diagnosis(
        [*node_findings, *cache_findings, *for_pyxis, launchers_finding], _settings_in(values)
    )


def _settings_in(values: Values) -> list[SettingInUse]:
    """A variable of --env may be a secret, so only its name is shown."""
    keys = {setting.name: key for key, setting in SETTINGS.items()}
    found = []
    for name, origins in values.origins.items():
        for origin in (origin for origin in origins if name in keys and origin.given != ""):
            given = origin.given
            shown = shlex.join(map(str, given)) if isinstance(given, list | dict) else str(given)
            if name == "env":
                shown = " ".join(word.partition("=")[0] for word in shlex.split(shown))
            found.append(SettingInUse(keys[name], mask_urls(shown), origin.place))
    return sorted(found, key=lambda setting: setting.name)


def _examine_cache(settings: Settings) -> list[Finding]:
    try:
        return _try_cache(Cache.of(settings))
    except (Failure, OSError) as error:
        fix = "set --cache-dir to a directory that you can write"
        return [Finding("cache", CheckState.FAILURE, str(error), fix)]


def lock_semantics(kind: str, options: list[str]) -> str:
    """Why other nodes may not see a flock taken on this file system. Empty if they do."""
    local_options = _LOCAL_LOCK_OPTIONS.intersection(options)
    if local_options:
        return f"it is mounted with {min(local_options)}"
    if kind.startswith(_LOCAL_LOCKS_BY_DEFAULT):
        return f"that is the default of {kind}"
    return ""


@time_limited
def _try_cache(cache: Cache) -> list[Finding]:
    cache.create()
    sample = cache.temporary("file")
    copy = cache.temporary("file")
    link = cache.temporary("file")
    with ExitStack() as stack:
        for path in (sample, copy, link):
            stack.callback(remove, path)
        sample_file = stack.enter_context(open(cache.open(sample), "wb", buffering=0))
        copy_file = stack.enter_context(open(cache.open(copy), "wb"))
        sample_file.write(b"x" * PAGE)
        os.fsync(sample_file.fileno())
        findings = [
            _examine_location(cache),
            _examine_locks(sample_file.fileno(), sample),
            _examine_links(sample, link),
            _examine_reflinks(sample_file.fileno(), copy_file.fileno()),
        ]
    space = room("cache space", cache.space().free, "run `fatsqsh prune --min-free 10%` from cron")
    return [*findings, _examine_modes(cache), space]


def _examine_location(cache: Cache) -> Finding:
    detail = f"{cache.root} ({file_system(cache.root)[0]})"
    if is_local(cache.root):
        detail += "; only this node sees it"
    return Finding("cache", CheckState.OK, detail)


def _examine_locks(descriptor: int, path: Path) -> Finding:
    problem = _flock_problem(descriptor, path)
    if problem:
        return Finding("locks", CheckState.OK, f"{problem}. Claim files keep builders apart")
    return Finding("locks", CheckState.OK, "flock works")


def _flock_problem(descriptor: int, path: Path) -> str:
    """Takes the lock twice. Where flock works, the second try is refused."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with open(path, "r+b") as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        why = lock_semantics(*file_system(path.parent))
        if why:
            return f"flock holds only within a node: {why}"
        return ""
    except OSError as error:
        return f"flock fails: {error.strerror}"
    return "flock does nothing"


def _examine_links(path: Path, link: Path) -> Finding:
    try:
        os.link(path, link)
    except OSError as error:
        return Finding("hard links", CheckState.OK, f"{error.strerror}, so renames stand in")
    return Finding("hard links", CheckState.OK, "supported")


def _examine_reflinks(source: int, target: int) -> Finding:
    try:
        reflink(source, target, PAGE)
    except OSError:
        return Finding("reflinks", CheckState.OK, "none, so each image holds a copy of its base")
    return Finding("reflinks", CheckState.OK, "supported")


def _examine_modes(cache: Cache) -> Finding:
    mode = stat.S_IMODE(cache.directory.stat().st_mode)
    share = f"to share it: chgrp GROUP {cache.directory}; chmod 2770 {cache.directory}"
    if cache.root != cache.directory:
        detail = f"{mode:o}: anyone can write, so each user has a private cache; root prunes all"
        if mode & stat.S_ISVTX:
            return Finding("modes", CheckState.OK, detail)
        return Finding("modes", CheckState.WARNING, detail, f"chmod 1777 {cache.directory}")
    if mode & stat.S_IWGRP and mode & stat.S_ISVTX:
        detail = f"{mode:o}: the sticky bit keeps users from pruning for each other"
        return Finding("modes", CheckState.WARNING, detail, share)
    group_rights = mode & stat.S_IRWXG
    closed = [
        str(path)
        for path in cache.root.iterdir()
        if path.is_dir() and group_rights & ~path.stat().st_mode
    ]
    if closed:
        detail = f"{closed[0]} is less open to the group than the cache is"
        fix = f"as their owner: chmod -R g+rwX {' '.join(closed)}"
        return Finding("modes", CheckState.WARNING, detail, fix)
    if mode & stat.S_IWGRP:
        return Finding("modes", CheckState.OK, f"{mode:o}: its group can build")
    return Finding("modes", CheckState.OK, f"{mode:o}: only its owner can build")


def _examine_pyxis() -> tuple[Finding, Plugin | None]:
    config = configuration()
    if not config:
        detail = "no Slurm controller answers here, so it was not checked"
        return Finding("pyxis", CheckState.OK, detail), None
    plugstack = _plugstack_file(config)
    if pyxis := find_pyxis(plugstack):
        return _examine_pyxis_options(pyxis), pyxis
    fix = "install pyxis if jobs are to use --container-image; `fatsqsh srun` does without it"
    return Finding("pyxis", CheckState.WARNING, f"it is not in {plugstack}", fix), None


def _examine_hook(launcher: Launcher | None) -> Finding:
    hooks = [
        hook for top in configuration_directories() for hook in sorted(top.glob("hooks.d/*.sh"))
    ]
    ours = [hook for hook in hooks if STUB_RECORD.encode() in _start_of(hook)]
    fix = "save what `fatsqsh hook` prints as Enroot's hooks.d/00-fatsqsh.sh, with mode 755"
    if not ours and launcher is Launcher.HOOK:
        return Finding("hook", CheckState.WARNING, "not installed, so no stub can start", fix)
    if not ours:
        return Finding("hook", CheckState.OK, "not installed; only --launcher hook needs it")
    earlier = [hook for hook in hooks[: hooks.index(ours[0])] if os.access(hook, os.X_OK)]
    if earlier:
        detail = f"{earlier[0]} runs before it, on an empty root"
        fix = f"move ours to {earlier[0].parent}, under a name that sorts first"
        return Finding("hook", CheckState.WARNING, detail, fix)
    # Given a blank stub, a hook that can run fatsqsh says that the stub is damaged.
    with tempfile.TemporaryDirectory(prefix="fatsqsh-doctor-") as root:
        Path(root, STUB_RECORD).parent.mkdir()
        Path(root, STUB_RECORD).touch()
        trial = process.capture([ours[0]], {**process.clean_environment(), "ENROOT_ROOTFS": root})
    if "stub is damaged" not in trial.stderr:
        detail = f"{ours[0]} does not run here: {trial.stderr.strip()}"
        return Finding("hook", CheckState.WARNING, detail, fix)
    return Finding("hook", CheckState.OK, f"{ours[0]} runs")


def _start_of(file: Path) -> bytes:
    with suppress(OSError), open(file, "rb") as opened:
        return opened.read(PAGE)
    return b""


def _examine_importer(pyxis: Plugin | None) -> Finding:
    if pyxis is None or not pyxis.importer:
        return Finding("importer", CheckState.OK, "none; pyxis imports anew for every step")
    fix = f"set importer= in {pyxis.file} to a fatsqsh-importer that every node can run"
    if b"fatsqsh" not in _start_of(Path(pyxis.importer)) and os.path.exists(pyxis.importer):
        return Finding("importer", CheckState.OK, f"{pyxis.importer}, which is the site's own")
    trial = process.capture([pyxis.importer, "--help"])
    if trial.returncode:
        detail = f"{pyxis.importer} does not run here: {trial.stderr.strip()}"
        return Finding("importer", CheckState.WARNING, detail, fix)
    return Finding("importer", CheckState.OK, f"{pyxis.importer} runs")


def _examine_pyxis_options(pyxis: Plugin) -> Finding:
    if pyxis.mounts:
        return Finding("pyxis", CheckState.OK, "it mounts images")
    detail = "it unpacks the whole image for every step, on every node"
    setting = f"with pyxis 0.22 or later, add use_squashfuse=1 to its line in {pyxis.file}"
    fix = f"`fatsqsh srun` mounts them. For other lines, use the hook; or, {setting}"
    return Finding("pyxis", CheckState.WARNING, detail, fix)


def _plugstack_file(config: dict[str, str]) -> Path:
    directory = Path(config.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    name = config.get("PlugStackConfig", "(null)")
    if name == "(null)":
        return directory / "plugstack.conf"
    return directory / name


def _examine_launchers(node_findings: Sequence[Finding], has_pyxis: bool) -> Finding:
    usable = []
    if has_pyxis:
        usable.append("pyxis")
    states = {finding.check: finding.state for finding in node_findings}
    if CheckState.FAILURE in states.values():
        detail = "; ".join([*usable, "not enroot"])
        return Finding(_LAUNCHERS, CheckState.WARNING, detail, "fix the failures above")
    if states[OVERLAY] is not CheckState.OK:
        detail = "; ".join([*usable, "enroot, which unpacks images here"])
        return Finding(_LAUNCHERS, CheckState.WARNING, detail, "see the overlay check above")
    return Finding(_LAUNCHERS, CheckState.OK, "; ".join([*usable, "enroot, which mounts images"]))
