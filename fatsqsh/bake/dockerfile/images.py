"""The configuration of an image that a stage begins with."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from fatsqsh.bake.stack import Base
from fatsqsh.cache.directory import Cache, read_json, write_record
from fatsqsh.cache.layout import Area
from fatsqsh.container.image_config import ImageConfig, read_config
from fatsqsh.core import report
from fatsqsh.core.errors import Failure
from fatsqsh.core.records import Record, from_json
from fatsqsh.core.references import BaseImage, RegistryImage
from fatsqsh.core.request import Request, digest
from fatsqsh.sources.registry import Registry


class _NotImported(Record, rename="pascal"):
    """What a registry knows of an image, and Enroot's import drops."""

    user: str | None = None
    shell: Sequence[str] | None = None
    on_build: Sequence[str] | None = None


def config_of(image: BaseImage, base: Base, request: Request, cache: Cache) -> ImageConfig:
    """Raises ValueError for an image that cannot be built on."""
    config = read_config(base.image)
    if not isinstance(image, RegistryImage) or not str(base.content_id).startswith("sha256:"):
        return config
    rest = _ask_once(image, str(base.content_id), request, cache)
    if rest.on_build:
        raise ValueError(f"{image} has ONBUILD instructions; only those of a stage are supported")
    return config._replace(user=rest.user or "", shell=tuple(rest.shell or config.shell))


def _ask_once(image: RegistryImage, version: str, request: Request, cache: Cache) -> _NotImported:
    name = digest(["configuration", version])
    for holder in filter(None, [cache, cache.shared]):
        document = read_json(holder.record(Area.SUMS, name))
        if document and (known := from_json(_NotImported, document)):
            return known
    try:
        registry = Registry(image, request.arch, request.settings.network_timeout)
        rest = msgspec.convert(registry.configuration(version), _NotImported)
    except (Failure, msgspec.ValidationError) as error:  # the import may be from a site's mirror
        report.note(f"{error}; taking its USER for root, and its SHELL for /bin/sh")
        return _NotImported()
    with suppress(OSError):
        write_record(cache, cache.record(Area.SUMS, name), rest)
    return rest
