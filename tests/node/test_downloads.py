"""A builder keeps its installer's downloads on its node."""

import pytest

from scripts.server import Handler
from tests.support.artifacts import wheel

MARK = ["--", "python3", "-c", "import left; print(left.MARK)"]


class Index:
    """Counts how often the wheel is really sent."""

    def __init__(self, fat, web, installer):
        self.fat = fat
        self.web = web
        self.installer = installer
        self.sent = 0
        self.builds = 0
        self.lifetime = ""
        web.tricks[wheel("left")[0]] = self._answer
        self.put(1)

    def put(self, mark):
        self.web.put(*wheel("left", code=f"MARK = {mark}"))

    def _answer(self, handler):
        def send_response(status, send=handler.send_response):
            self.sent += status == 200 and handler.command == "GET"
            send(status)
            if self.lifetime:
                handler.send_header("Cache-Control", self.lifetime)

        handler.send_response = send_response
        Handler.do_GET(handler)
        del handler.send_response

    def install_afresh(self, *options):
        """What a job then imports, and whether the wheel was downloaded for it."""
        self.builds += 1
        self.sent = 0
        install = f'installer = "{self.installer}"\npackages = ["left"]\nsalt = "{self.builds}"'
        self.fat.recipe(f"[install]\n{install}")
        job = self.fat("run", "--strict", *options, *MARK)
        assert job.code == 0, job
        return int(job.stdout), self.sent > 0


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_wheel_is_downloaded_again_only_if_the_kept_one_will_not_do(
    fat, web, node_cache, installer
):
    fat.env["PIP_TRUSTED_HOST"] = "127.0.0.1"  # pip keeps nothing else that comes over plain HTTP
    index = Index(fat, web, installer)
    assert index.install_afresh() == (1, True)
    assert index.install_afresh() == (1, False)
    index.put(2)
    assert index.install_afresh() == (2, True)
    (kept,) = node_cache.glob("*/downloads-*/files")
    largest = max(
        (path for path in kept.rglob("*") if path.is_file()),
        key=lambda path: ("left" in path.parts, path.stat().st_size),
    )
    largest.unlink()
    assert index.install_afresh() == (2, True)
    (kept,) = node_cache.glob("*/downloads-*/files")
    assert {path.name.partition("-")[0] for path in kept.glob("uv/*")} <= {"wheels", "archive"}
    assert index.install_afresh("--refresh") == (2, True)


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.stress
def test_only_an_immutable_wheel_is_taken_on_the_servers_word(fat, web, node_cache, installer):
    fat.env["PIP_TRUSTED_HOST"] = "127.0.0.1"
    index = Index(fat, web, installer)
    index.lifetime = "max-age=3600"
    index.install_afresh()
    index.put(2)
    index.lifetime = "max-age=3600, immutable"
    assert index.install_afresh() == (2, True)
    assert index.install_afresh() == (2, False)


def test_a_node_cache_on_a_small_disk_does_not_fail_a_build(fat, web, node_cache, sandbox):
    sandbox.mount("tmpfs", node_cache, "size=1M")
    web.put(*wheel("left", code="MARK = 1", more={"left/large": "x" * (2 << 20)}))
    fat.recipe('[install]\ninstaller = "uv"\npackages = ["left"]')
    assert fat("run", "--strict", *MARK).stdout == "1\n"
