"""`fatsqsh import`: a registry image as it is, cached for any pyxis line."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial

from fatsqsh.bake.read_request import settings_from
from fatsqsh.cache.bases import Imports
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.marks import lease_to_this_job
from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.options import ImportOptions
from fatsqsh.core.recipe import Recipe
from fatsqsh.core.references import RegistryImage, parse_base
from fatsqsh.core.request import Launcher, Request
from fatsqsh.core.values import read_options
from fatsqsh.export.stubs import stub_for
from fatsqsh.sources.importer import Importer


def import_for_pyxis(
    name: str, options: Mapping[str, object], strict: bool, for_step: bool = False
) -> str:
    """What to give --container-image. A file is returned as it is.

    With `for_step`, all the nodes of this job step get the same image.
    """
    image = parse_base(name)
    if not isinstance(image, RegistryImage):
        return image.path
    late = Failure(Cause.TIMEOUT, f"importing {image} took too long")
    try:
        values = read_options(ImportOptions, options)
        arch = values.arch or os.uname().machine
        request = Request(image, None, None, None, arch, Recipe(), settings_from(values))
        as_stub = values.launcher is Launcher.HOOK
        seconds = request.settings.build_timeout
        cached = partial(_cached, request, image, as_stub, for_step)
        return tasks.within(seconds, late, cached, grace=15)
    except (Failure, OSError) as error:
        if strict:
            raise
        report.note(f"leaving {image} to pyxis: {Failure.of(error)}")
        return image.address


def _cached(request: Request, image: RegistryImage, as_stub: bool, for_step: bool) -> str:
    cache = Cache.of(request.settings)
    cache.create()
    imports = Imports(cache, image, request.arch)
    is_cached = cache.with_timeout(imports.best) is not None
    entry = Importer(request, image, wait_if_busy=not is_cached).imported(imports, for_step)
    slot = cache.base(entry.path.stem).name
    lease_to_this_job(cache, slot)
    stub = as_stub and stub_for(request.settings, slot, entry.id, [entry.path])
    return str(stub or entry.path)
