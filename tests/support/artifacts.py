"""Wheels, tarballs and base images."""

import io
import re
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from fatsqsh.core.files import remove_tree
from scripts import debian
from scripts.debian import BUILD

# Every container reads its Python through squashfuse, which keeps only three unpacked fragments.
QUICK_TO_READ = ("-all-root", "-comp", "lz4", "-b", "16K", "-no-fragments")
PACKAGES = "usr/local/lib/python3.11/dist-packages"  # where pip installs in the bases

# What the slim base keeps of Debian: programs in /usr/bin, whole paths, and libraries that are
# loaded by other means than a name in one of those programs.
_TOOLS = (
    "bash cat chmod chown cp dash echo env false id ln ls mkdir mkfifo mv rm sh sleep touch true "
    "uname python3*"
)
_KEPT = [
    "etc",
    "lib",
    "lib64",
    "bin",
    "root",
    "tmp",
    "usr/lib64",
    "usr/lib/python3*",
    "usr/lib/ssl",
    "usr/local",
    "usr/share/ca-certificates",
]
_LIBRARIES = ("ld-", "libzstd", "libgcc", "librt.", "libpthread", "libdl.", "libutil.")


def wheel(name, version="1.0", requires=(), code="", tag="py3-none-any", more=(), programs=()):
    """The file name and the bytes of a wheel whose one package has `VERSION` and `code`.

    `more` maps the names of further files to their texts. Those in `programs` are executable.
    """
    info = f"{name}-{version}.dist-info"
    extras = re.findall(r"extra == '(\w+)'", " ".join(requires))
    metadata = [f"Name: {name}", f"Version: {version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in extras]
    metadata += [f"Requires-Dist: {line}" for line in requires]
    about = f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n"
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata, ""]),
        f"{info}/WHEEL": about,
        **dict(more),
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in files.items():
            header = zipfile.ZipInfo(path)
            if path in programs:
                header.external_attr = 0o100750 << 16
            archive.writestr(header, text)
    return f"{name}-{version}-{tag}.whl", buffer.getvalue()


def member(name, kind=tarfile.REGTYPE, **attributes):
    """A header for `tarball`, for an entry that is more than a plain file."""
    info = tarfile.TarInfo(name)
    info.type = kind
    info.mtime = 1_700_000_000
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def tarball(files, compression="gz"):
    """`files` maps a name or a TarInfo to its content."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = name
            if isinstance(name, str):
                info = member(name)
            data = content or b""
            if isinstance(data, str):
                data = data.encode()
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def as_tarball(content):
    """Bytes stay as they are, and a dict of files is packed."""
    if isinstance(content, bytes):
        return content
    return tarball(content)


def project(version="1.0", requirements="left\n", requires=("right",), **more):
    """The files of a commit: sources, a requirements file and a wheel."""
    name, data = wheel("app", version, requires)
    return {
        "App/src/requirements.txt": requirements,
        "App/src/main.py": f"# {version}\n",
        f"App/{name}": data,
        **more,
    }


# Prints the versions that installing a `project` gives.
PRINT_VERSIONS = "import app, left, right; print(app.VERSION, left.VERSION, right.VERSION)"


def pack(directory, image, *options):
    subprocess.run(
        ["mksquashfs", directory, image, "-noappend", "-quiet", "-no-progress", *options],
        check=True,
    )
    return image


def unpack(image, directory):
    subprocess.run(["unsquashfs", "-quiet", "-no-progress", "-d", directory, image], check=True)
    return directory


def read(image, path):
    """A file's text, or None if the image has no such file."""
    done = subprocess.run(["unsquashfs", "-cat", image, path], capture_output=True, text=True)
    if done.returncode:
        return None
    return done.stdout


def changed_base(base, image, script, *options):
    """`base` after running shell text in its unpacked root."""
    root = unpack(base, image.with_suffix(".root"))
    subprocess.run(["sh", "-ec", script], cwd=root, check=True, umask=0o022)
    pack(root, image, *(options or QUICK_TO_READ))
    remove_tree(root)
    return image


def is_out_of_date(product, *sources):
    if not product.exists():
        return True
    return any(product.stat().st_mtime < source.stat().st_mtime for source in sources)


def made_once(name, sources, make_root):
    """An image in build/, made again when a file of `sources` is newer.

    `make_root` gets an empty directory to work in, and returns the root to pack.
    """
    BUILD.mkdir(exist_ok=True)
    image = BUILD / f"{name}.sqsh"
    with FileLock(BUILD / f"{name}.lock"), tempfile.TemporaryDirectory() as directory:
        if is_out_of_date(image, Path(__file__), *sources):
            root = make_root(Path(directory))
            shutil.move(pack(root, Path(directory, "image"), *QUICK_TO_READ), image)
    return image


def spare_python_its_collections(root):
    """Collecting garbage is a quarter of the time of a short pip, and the tests run thousands."""
    line = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"
    (root / "usr/lib/python3/dist-packages/no-collections.pth").write_text(line)
    return root


def slim_base():
    """The Debian base cut down to Python, pip and a shell, since every build copies it."""

    def make_root(directory):
        full = unpack(debian.debian_base(), directory / "full")
        slim = directory / "slim"
        wanted = []
        for pattern in _KEPT:
            wanted += full.glob(pattern)
        for tool in _TOOLS.split():
            wanted += full.glob(f"usr/bin/{tool}")
        for path in [*wanted, *_libraries(full, wanted)]:
            target = slim / path.relative_to(full)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
        return spare_python_its_collections(slim)

    return made_once("slim", [], make_root)


def developer_base():
    """Debian with git and a C compiler, made as quick as the slim base."""

    def make_root(directory):
        return spare_python_its_collections(unpack(debian.developer_base(), directory / "root"))

    return made_once("quick-developer", [], make_root)


def _libraries(root, wanted):
    """The shared libraries whose names occur in the wanted programs, or in one another."""
    present = {path.name: path for path in root.glob("usr/lib/*-linux-gnu/*.so*")}
    pending = [path for path in wanted if path.parent.name == "bin" and not path.is_symlink()]
    pending += root.glob("usr/lib/python3*/lib-dynload/*.so")
    found = {path for name, path in present.items() if name.startswith(_LIBRARIES)}
    found |= set(root.glob("usr/lib/ld-*"))
    for program in pending:
        for name in re.findall(rb"lib[\w+-]+\.so[.\d]*", program.read_bytes()):
            path = present.get(name.decode())
            if path and path not in found:
                found |= {path, path.resolve()}
                pending.append(path)
    return found
