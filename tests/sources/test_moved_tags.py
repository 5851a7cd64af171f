"""Tags that are pushed anew, to a real registry. The image is so small that it imports at once."""

import hashlib
import os
import re
import shutil
from pathlib import Path

import pytest

from fatsqsh.core.references import docker_arch
from tests.support.artifacts import read, unpack
from tests.support.registry import LOGIN, registry_server, token_front

pytestmark = pytest.mark.skipif(
    not shutil.which("docker-registry"), reason="docker-registry is not installed"
)
LAYER_SIZE = 20_000  # more than any image's configuration


@pytest.fixture
def registry(fat, no_container, small_image):
    login = f"machine 127.0.0.1 login {LOGIN[0]} password {LOGIN[1]}\n"
    fat.write(".config/enroot/.credentials", login)
    fat.env["FATSQSH_RUNTIME"] = "bwrap"
    with registry_server(fat.tmp_dir / "registry", small_image) as server:
        fat.env["FATSQSH_BASE"] = push(server, "first")
        yield server


def push(registry, value):
    return registry.push("app:1", "--config.env", f"WHICH={value}")


def which(image):
    return re.search(r"WHICH=(\w+)", read(image.strip(), "etc/environment"))[1]


def test_each_call_sends_a_head_and_sees_a_push_at_once(fat, registry):
    fat.built()
    before = registry.manifest_requests()
    assert [fat(command).status for command in ("build", "lookup")] == ["hit", "hit"]
    assert registry.manifest_requests() == [*before, "HEAD", "HEAD"]

    push(registry, "second")
    assert fat("lookup", "--offline").status == "hit"
    stale = fat("lookup")
    assert stale.status == "miss"
    assert "has moved" in stale.stderr
    assert which(fat.built().image) == "second"


def test_an_index_takes_a_head_too_and_moves_only_with_our_architecture(fat, registry):
    ours = docker_arch(os.uname().machine)
    registry.push("app:other", "--config.env", "WHICH=other")
    fat.env["FATSQSH_BASE"] = registry.push_index("app", "all", {ours: "1"})
    fat.built()
    registry.push_index("app", "all", {ours: "1", "s390x": "other"})
    before = registry.manifest_requests()
    assert [fat("lookup").status for _ in range(2)] == ["hit", "hit"]
    assert registry.manifest_requests() == [*before, "HEAD", "GET", "HEAD"]
    registry.push_index("app", "all", {ours: "other"})
    assert fat("lookup").status == "miss"


def test_a_miss_does_not_give_the_import_of_a_tag_that_has_moved(fat, registry):
    imported = fat("import", fat.env["FATSQSH_BASE"]).stdout.strip()
    assert fat("lookup").image == imported
    name = push(registry, "second")
    # The cache cannot record the move, so the call must go by what it has heard itself.
    shutil.rmtree(fat.cache / "tmp")
    fat.write("cache/tmp", "not a directory")
    assert fat("lookup").image == name.replace("/", "#")


def test_a_pinned_lookup_asks_no_registry_but_heeds_a_move_that_was_seen(fat, registry):
    tarball = Path(fat.env["FATSQSH_TARBALL"]).read_bytes()
    fat.env["FATSQSH_SHA256"] = hashlib.sha256(tarball).hexdigest()
    fat.built()
    push(registry, "second")
    for words, status in [((), "hit"), (("--tarball-id=other",), "miss")]:
        answer = fat("lookup", *words, PYTHONVERBOSE=1)
        assert answer.status == status
        assert "import 'requests'" not in answer.stderr
    assert fat("explain").state == "stale"
    assert fat("lookup").status == "miss"


def test_a_registry_that_is_down_gives_the_image_until_a_move_has_shown(fat, registry):
    def refuse(*methods):
        def trick(handler):
            is_refused = handler.command in methods and "/manifests/" in handler.path
            if is_refused:
                handler.send(429, b"")
            return is_refused

        front.trick = trick

    with token_front(registry) as front:
        fat.env["FATSQSH_BASE"] = f"{front.host}/app:1"
        fat.built()
        refuse("HEAD", "GET")
        assert fat("lookup").status == "hit"

        push(registry, "second")
        refuse("GET")  # as Docker Hub does at its limit
        assert fat("lookup").status == "miss"
        refuse("HEAD", "GET")
        fat.age(400)
        assert fat("lookup").image == f"{front.host}#app:1"
        fat("prune")
        assert fat("lookup").status == "miss"


def test_a_registry_without_head_is_asked_with_get(fat, registry):
    with token_front(registry) as front:
        front.trick = lambda handler: handler.command == "HEAD" and not handler.send(405, b"")
        name = f"{front.host}/app:1"
        assert which(fat("import", name).stdout) == "first"
        push(registry, "second")
        assert which(fat("import", name).stdout) == "second"


def test_the_nodes_of_a_step_share_one_head_and_one_digest(fat, registry):
    def importer(step, **env):
        slurm = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step, "SLURM_STEP_NUM_NODES": 4}
        uri = f"docker://{fat.env['FATSQSH_BASE']}"
        return fat.spawn("fatsqsh-importer", "get", uri, **slurm, **env)

    fat("import", fat.env["FATSQSH_BASE"])
    before = registry.manifest_requests()
    nodes = [importer(step=0) for _ in range(3)]
    (image,) = {node.wait().stdout for node in nodes}
    assert registry.manifest_requests() == [*before, "HEAD"]

    push(registry, "second")
    assert which(importer(step=1).wait().stdout) == "second"
    assert importer(step=0).wait().stdout == image  # the step's last node is late

    fat.age(400)
    fat("prune")
    assert not list(fat.cache.glob("steps/*"))


def test_a_new_tag_downloads_only_its_new_layer_on_the_sites_scratch_disk(fat, registry, runtime):
    def layers_downloaded_for(name):
        before = len(registry.blobs_fetched())
        answer = fat("import", "--strict", name, ENROOT_TEMP_PATH=scratch, FATSQSH_WORK_DIR=None)
        assert answer.code == 0, answer
        return sum(size >= LAYER_SIZE for size in registry.blobs_fetched()[before:]), answer.stdout

    def push_with_a_layer(name):
        registry.add_layer({name: os.urandom(LAYER_SIZE)})
        return registry.push(f"app:{name}")

    scratch = fat.tmp_dir / "raid"
    packer = shutil.which("mksquashfs")
    fat.fake("mksquashfs", f'echo "$@" >>{fat.tmp_dir}/packed; exec {packer} "$@"')
    fat.cache.mkdir()
    fat.cache.chmod(0o2755)  # its group may read what needed the registry's login
    layers_downloaded_for(push_with_a_layer("one"))
    count, image = layers_downloaded_for(push_with_a_layer("two"))
    assert count == 1
    assert {"one", "two"} <= set(os.listdir(unpack(image.strip(), fat.tmp_dir / "root")))
    assert f"{scratch}/" in (fat.tmp_dir / "packed").read_text()
    assert not list(scratch.iterdir())

    layers = list(fat.cache.glob(f"base/*.{runtime}-*"))
    assert {path.stat().st_mode & 0o044 for path in [*layers, Path(image.strip())]} == {0o040}
    fat.age(400)
    fat("prune")
    assert not list(fat.cache.glob("base/*"))


@pytest.mark.stress
def test_a_damaged_layer_is_downloaded_again_and_replaced(fat, registry, runtime):
    registry.add_layer({"large": os.urandom(1 << 20)})
    fat("import", push(registry, "second"))
    damaged = max(fat.cache.glob(f"base/*.{runtime}-*"), key=lambda path: path.stat().st_size)
    with open(damaged, "r+b") as file:
        file.seek(1 << 19)
        file.write(b"damage")
    mended = fat("import", push(registry, "third"))
    assert which(mended.stdout) == "third"
    assert mended.stderr.count("trying again") == 2
    assert "trying again" not in fat("import", push(registry, "fourth")).stderr
