"""What the warm process of warm.py does once, so that its commands need not."""

import gc
import importlib
import pkgutil

import fatsqsh
from fatsqsh.container.guest_archive import builder_archive

# Forking costs by the process's size. So this comes first, and the imports reuse its garbage.
builder_archive()
gc.collect()
for module in pkgutil.walk_packages(fatsqsh.__path__, "fatsqsh."):
    if not module.name.startswith(("fatsqsh.__main__", "fatsqsh.guest")):
        importlib.import_module(module.name)
for name in ("filelock", "rich.console", "rich.table", "tests.support.stand_in"):
    importlib.import_module(name)
gc.freeze()  # or each command's first collection would copy all these objects' pages
