"""Chooses the store of compiled kernels for a job. guest/kernel_cache.py uses it in the job."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.directory import Cache, time_limited
from fatsqsh.cache.kernels import scope_of_build, store_of
from fatsqsh.core.constants import HOST_MOUNT_DIR
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.manifest import Manifest
from fatsqsh.core.recipe import CacheScope
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.script import guest_program

_COMPILERS = {
    "TRITON_CACHE_DIR": CacheScope.CONTENTS,
    "DG_JIT_CACHE_DIR": CacheScope.CONTENTS,  # DeepGEMM
    "SGLANG_DG_CACHE_DIR": CacheScope.CONTENTS,  # SGLang overwrites DG_JIT_CACHE_DIR with this
    "CUDA_CACHE_PATH": CacheScope.CONTENTS,
    # Inductor finds a backward graph by the forward one, whatever a custom op's code is now.
    "TORCHINDUCTOR_CACHE_DIR": CacheScope.COMMIT,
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
    commit = _commit_scope(request, answer)
    scopes = {**_COMPILERS, **request.recipe.job_cache}
    settings = {
        "store": _IN_CONTAINER,
        "scopes": {
            name: commit if scope is CacheScope.COMMIT else scope for name, scope in scopes.items()
        },
        "is_of_group": is_of_group,
        "mode": cache.file_mode & 0o440 if is_of_group else 0o400,
        "source_dir": request.recipe.install.source_dir,
    }
    words = f"{guest_program('kernel_cache.py')} {quote(json.dumps(settings))}"
    script = f'if command -v python3 >/dev/null; then set -- {words} "$@"; fi\n'
    return KernelStore(Mount(str(directory), _IN_CONTAINER, writable=True), script)


def _commit_scope(request: Request, answer: Answer) -> str | None:
    """None unless the job's code is that of one build.

    A live checkout may be edited at any moment, and so may the directory that a job without a
    source runs from, as many with a Dockerfile do. A fallback installs whatever the servers have
    today.
    """
    has_source = request.installed_checkout or request.has_tarball
    if answer.is_baked and has_source and not request.is_live:
        return scope_of_build(request.key, answer.build)
    return None


@time_limited
def _make_directory(cache: Cache, request: Request, answer: Answer) -> tuple[Path, bool]:
    """The store's directory, and whether the whole group shares it."""
    is_of_group = False
    with suppress(FileNotFoundError):
        is_of_group = (cache.root / _OPT_IN_FILE).lstat().st_uid == cache.root.stat().st_uid
    manifest = manifest_of(cache, answer.slot) if answer.is_baked else Manifest()
    if not manifest.inputs:
        manifest = Manifest(inputs=request.inputs())
    directory = store_of(cache, manifest, is_of_group)
    cache.mkdir(directory)
    with suppress(OSError):  # prune goes by its time
        os.utime(directory)
    return directory, is_of_group
