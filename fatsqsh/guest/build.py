"""The entry point in a build's container. It reads order.json and answers in answer.json."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from fatsqsh.guest.common import HOST_MOUNT_DIR, MARKER
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.install import Installer
from fatsqsh.guest.packages import versions
from fatsqsh.guest.plan import Plan


def build_main() -> None:
    lent = Path(HOST_MOUNT_DIR)
    order = json.loads((lent / "order.json").read_text())
    (lent / "scratch").mkdir(exist_ok=True)
    installer = Installer(
        order["recipe"], Plan(*order["plan"]), lent / "tree", lent / "scratch", order["variables"]
    )
    installer.workers = order["workers"]
    answer: dict[str, Any] = {}
    try:
        installer.perform(order["steps"])
        if order["last"]:
            installer.keep_source()
            Path(MARKER).parent.mkdir(exist_ok=True)
            Path(MARKER).write_text(order["key"] + "\n")
            answer["packages"] = versions(installer.env)
    except InstallError as error:
        answer.update(cause=error.cause, error=str(error))
    except OSError as error:
        print(error)
        answer.update(cause=Cause.FILESYSTEM, error=f"step {installer.step}: {error}")
    (lent / "answer.json").write_text(json.dumps(answer))
    sys.exit("error" in answer)
