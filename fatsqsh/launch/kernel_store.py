"""Chooses the store of compiled kernels for a job. guest/kernel_cache.py uses it in the job."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.directory import Cache, time_limited
from fatsqsh.cache.layout import Area
from fatsqsh.container.runtime import Mount
from fatsqsh.core.recipe import CacheScope
from fatsqsh.core.request import Answer, Request, digest
from fatsqsh.portable.constants import HOST_MOUNT_DIR

_COMPILERS = {
    "TRITON_CACHE_DIR": CacheScope.CONTENTS,
    "TORCHINDUCTOR_CACHE_DIR": CacheScope.CONTENTS,
    "DG_JIT_CACHE_DIR": CacheScope.CONTENTS,  # DeepGEMM
    "CUDA_CACHE_PATH": CacheScope.CONTENTS,
    "FLASHINFER_WORKSPACE_BASE": CacheScope.COMMIT,
    "VLLM_CACHE_ROOT": CacheScope.COMMIT,  # vLLM moves the caches of Inductor and Triton here
}
_OPT_IN_FILE = "share-kernels"
_IN_CONTAINER = f"{HOST_MOUNT_DIR}/kernels"


class KernelStore(NamedTuple):
    mount: Mount
    script: str  # shell text that wraps the command in "$@"


def kernel_store(request: Request, answer: Answer) -> KernelStore:
    cache = Cache.of(request.settings)
    directory, is_of_group = _make_directory(cache, request, answer)
    checkout = request.checkout
    commit = digest([request.key, answer.build, checkout and checkout.whole_content])
    scopes = {**_COMPILERS, **request.recipe.job_cache}
    settings = {
        "store": _IN_CONTAINER,
        "scopes": {
            name: commit if scope is CacheScope.COMMIT else scope for name, scope in scopes.items()
        },
        "is_of_group": is_of_group,
        "mode": cache.file_mode & 0o440 if is_of_group else 0o400,
    }
    program = files("fatsqsh.guest").joinpath("kernel_cache.py").read_text()
    words = f"python3 -I -S -B -c {quote(program)} {quote(json.dumps(settings))}"
    script = f'if command -v python3 >/dev/null; then set -- {words} "$@"; fi\n'
    return KernelStore(Mount(str(directory), _IN_CONTAINER, writable=True), script)


@time_limited
def _make_directory(cache: Cache, request: Request, answer: Answer) -> tuple[Path, bool]:
    """The store's directory, and whether the whole group shares it."""
    is_of_group = False
    with suppress(FileNotFoundError):
        is_of_group = (cache.root / _OPT_IN_FILE).lstat().st_uid == cache.root.stat().st_uid
    layers = []
    if answer.is_baked:
        layers = [layer.name for layer in manifest_of(cache, answer.slot).layers]
    key = digest([request.arch, layers or request.base.identity()])
    directory = cache.area(Area.KERNELS) / f"{'group' if is_of_group else os.geteuid()}-{key}"
    cache.mkdir(directory)
    with suppress(OSError):  # prune goes by its time
        os.utime(directory)
    return directory, is_of_group
