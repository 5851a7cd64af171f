"""Works on a root's files with no container, since the image may have no program at all.

These functions are for `Root.call`, under which a link of the image cannot lead to the host. They
raise ValueError for a mistake in the recipe. This module imports little, so that it loads quickly.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core.constants import NO_LOGIN_SHELL
from fatsqsh.core.file_copier import FileCopier

_APT_SETTING = "/etc/apt/apt.conf.d/99-fatsqsh"
# Enroot starts a login shell, whose profiles would override ENV: Debian's sets a PATH of its own.
# It starts FAKE_SHELL if there is one, and a script loses the "-" that marks a login.
# DEFAULT_HOME lets it go on without the directory that HOME names.
_WITHOUT_LOGIN = f"\nFAKE_SHELL {NO_LOGIN_SHELL}\nDEFAULT_HOME yes\n"
_NO_LOGIN_SCRIPT = '#!/bin/sh\nexec /bin/sh "$@"\n'
_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_PERMISSIONS = {"r": 0o444, "w": 0o222, "x": 0o111, "X": 0o111, "s": 0o6000, "t": 0o1000}


class Member(NamedTuple):
    """A file, link or directory to copy."""

    path: str  # on the host
    name: str  # within the destination
    is_named: bool = False  # the instruction names this very file, and not a directory above it


def make_directories(directories: Sequence[str]) -> None:
    for directory in directories:
        os.makedirs(os.path.realpath(directory), exist_ok=True)


def copy_in(
    directories: Sequence[str], members: Sequence[Member], destination: str, chmod: str
) -> None:
    """Make `directories` first. Only a lone file may take the destination's own name."""
    make_directories(directories)
    top = os.path.realpath(destination)
    if not destination.endswith("/") and not os.path.isdir(top):
        if len(members) > 1:
            raise ValueError(f"several files need a directory to go to; write {destination}/")
        members = [member._replace(name=os.path.basename(top)) for member in members]
        top = os.path.dirname(top)
    os.makedirs(top, exist_ok=True)
    copy_members([member._replace(path=member.path.lstrip("/")) for member in members], top, chmod)


def copy_members(members: Sequence[Member], top: str, chmod: str = "") -> None:
    copier = FileCopier()
    copied = []
    for member in members:
        source = Path(member.path)
        target = Path(top, member.name)
        if stat.S_ISDIR(source.lstat().st_mode):
            if not target.is_dir():
                target.unlink(missing_ok=True)
                target.mkdir()
            copied.append((source, target))
            continue
        if target.is_dir() and not target.is_symlink():
            raise ValueError(f"{target} is a directory, which a file cannot replace")
        target.unlink(missing_ok=True)
        copier.copy(source, target)
        _chmod(target, chmod)
    for source, target in reversed(copied):  # last, since each new file changes a directory's time
        shutil.copystat(source, target)
        _chmod(target, chmod)


def _chmod(path: Path, chmod: str) -> None:
    if chmod and not os.path.islink(path):
        os.chmod(path, mode_after(chmod, os.stat(path).st_mode))


def mode_after(chmod: str, mode: int) -> int:
    """The permissions that `chmod`, such as 755 or u=rwX,go=rX, makes of a file's `st_mode`."""
    if re.fullmatch("0?[0-7]{1,4}", chmod):
        return int(chmod, 8)
    for clause in filter(None, chmod.split(",")):
        parsed = re.fullmatch(r"([ugoa]*)((?:[-+=][rwxXst]*)+)", clause)
        if not parsed:
            raise ValueError(f"--chmod={chmod} is not a mode, such as 755 or u+x")
        classes = _union(_CLASSES, parsed[1] or "a")
        for operator, letters in re.findall(r"([-+=])(\w*)", parsed[2]):
            if not stat.S_ISDIR(mode) and not mode & 0o111:
                letters = letters.replace("X", "")
            bits = _union(_PERMISSIONS, letters) & classes
            if operator == "=":
                mode &= ~classes
            mode = mode & ~bits if operator == "-" else mode | bits
    return stat.S_IMODE(mode)


def _union(bits_of: Mapping[str, int], letters: str) -> int:
    bits = 0
    for letter in letters:
        bits |= bits_of[letter]
    return bits


class Prepared(NamedTuple):
    home: str
    variables: list[str]  # the names that a runtime will read from /etc/environment
    targets: list[str]  # of the mounts, without links
    temporary: list[str]  # the paths to remove after the command, each before its parent


def prepare_for_command(
    directories: Sequence[str], user: str, mount_points: Sequence[tuple[str, bool]]
) -> Prepared:
    """Make `directories`, and each of `mount_points`: a path, and whether it is a directory."""
    if not os.path.exists("/bin/sh"):
        raise ValueError("the image has no /bin/sh, so it can run no command")
    make_directories(directories)
    home = home_of(user)
    temporary: list[str] = []
    targets = []
    for path, is_directory in mount_points:
        targets.append(os.path.realpath(path))
        point = Path(targets[-1])
        missing = [one for one in (point, *point.parents) if not os.path.lexists(one)]
        for one in reversed(missing):
            if one == point and not is_directory:
                one.touch()
            else:
                one.mkdir()
        temporary[:0] = map(str, missing)
    with suppress(FileNotFoundError):
        # apt cannot become its sandbox user where only one user is mapped. sudo drops APT_CONFIG.
        Path(_APT_SETTING).write_text('APT::Sandbox::User "root";\n')
    variables = re.findall(r"(?m)^\s*([A-Za-z_]\w*)=", _text_of("/etc/environment"), re.ASCII)
    return Prepared(home, variables, targets, temporary)


def clean_up_after_command(temporary: Sequence[str]) -> None:
    """What the command has filled stays."""
    with suppress(OSError):
        os.unlink(_APT_SETTING)
    for path in temporary:
        with suppress(OSError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                os.rmdir(path)
            elif not os.lstat(path).st_size:
                os.unlink(path)


def home_of(user: str) -> str:
    """`user` is a name or a number, perhaps with a group. An empty one is root."""
    name = user.partition(":")[0] or "0"
    for line in _text_of("/etc/passwd").splitlines():
        fields = line.split(":")
        if len(fields) > 5 and name == fields[2 if name.isdecimal() else 0]:
            return fields[5]
    if name in ("0", "root"):
        return "/root"
    if not name.isdecimal():
        raise ValueError(f"the user {name} is not in the image's /etc/passwd")
    return "/"


def write_config(directories: Sequence[str], files: Mapping[str, str]) -> None:
    """Make `directories`, write Enroot's `files`, and have the image start as under Docker."""
    make_directories([*directories, "/etc", os.path.dirname(NO_LOGIN_SHELL)])
    login_defs = _text_of("/etc/login.defs").removesuffix(_WITHOUT_LOGIN) + _WITHOUT_LOGIN
    files = {**files, "/etc/login.defs": login_defs, NO_LOGIN_SHELL: _NO_LOGIN_SCRIPT}
    for name, text in files.items():
        Path(name).unlink(missing_ok=True)
        Path(name).write_bytes(os.fsencode(text))
    os.chmod(NO_LOGIN_SHELL, 0o755)


def _text_of(path: str) -> str:
    return os.fsdecode(Path(path).read_bytes()) if os.path.isfile(path) else ""
