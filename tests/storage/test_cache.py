"""A node's cache, as predictors use it."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from slipway.storage.cache import NodeCache
from slipway.storage.store import FolderStore
from slipway_predictor.cache_tidier import tidy
from slipway_predictor.files import Files
from tests.support.repos import contents, quantized

DIES_MIDWAY = """
import os, sys, pathlib
from slipway.storage.cache import NodeCache
def write(folder):
    (folder / "config.json").write_text("{")
    (folder / "half.safetensors").write_text("half")
    os._exit(0)
with NodeCache(pathlib.Path(sys.argv[1])).using(sys.argv[2], "", 1, write):
    pass
"""


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    return folder


@pytest.fixture
def build(tiny_llama, tmp_path):
    return quantized(tiny_llama, tmp_path / "build")


@pytest.fixture
def downloads(monkeypatch):
    names, download = [], FolderStore.download
    monkeypatch.setattr(
        FolderStore, "download", lambda store, name, to: (names.append(name), download(store, name, to))
    )
    return names


def start(root, build, limit=1e9):
    """Where a pod found the build. It must have got exactly that."""
    with Files(root.parent / "scratch", NodeCache(root, limit)).build(str(build), "model", "model") as (folder, _):
        assert contents(folder) | {"manifest.json": (build / "manifest.json").read_bytes()} == contents(build)
    return folder


def test_pods_that_start_at_once_download_once_and_a_later_one_not_at_all(root, build, downloads):
    with ThreadPoolExecutor() as pool:
        [folder] = set(pool.map(start, [root] * 4, [build] * 4))
    assert (start(root, build), folder.is_relative_to(root)) == (folder, True)
    assert sorted(downloads) == sorted(contents(folder))


def test_a_damaged_missing_or_foreign_file_is_never_served(root, build, downloads):
    [weights] = (folder := start(root, build)).glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x7f")
    (folder / "config.json").unlink()
    (folder / "chat_template.jinja").write_text("planted")
    downloads.clear()
    start(root, build)
    assert sorted(downloads) == ["config.json", weights.name]


def test_a_pod_that_dies_midway_harms_no_other(root, build):
    subprocess.run([sys.executable, "-c", DIES_MIDWAY, root, build], check=True)
    assert start(root, build).is_relative_to(root)


def test_the_least_recently_used_goes_and_never_one_in_use(root):
    cache = NodeCache(root, 2)

    def use(name):
        with cache.using(name, "", 1, lambda _: None):
            return "".join(each for each in "abcd" if cache.size_of(each, ""))

    assert [use(name) for name in "abac"] == ["a", "ab", "ab", "ac"]
    with cache.using("a", "", 1, print):
        assert [use(name) for name in "bd"] == ["ab", "ad"]
        with cache.using("b", "", 1, print), pytest.raises(OSError, match="does not fit"):
            use("c")


def test_a_build_that_does_not_fit_or_a_cache_that_is_broken_costs_only_a_download(root, build):
    assert not start(root, build, limit=10).is_relative_to(root)
    assert not start(root / "missing", build).is_relative_to(root / "missing")


def test_kernels_are_kept_checked_and_leave_with_their_build(root, build, tmp_path):
    def compile_in(pod):
        with Files(tmp_path / pod, NodeCache(root)).kernels(str(build), "an engine") as folder:
            found = contents(folder)
            (folder / "kernel").write_text("compiled" * 100)
        return found

    assert (compile_in("first"), compile_in("second")) == ({}, {"kernel": b"compiled" * 100})
    [archive] = root.rglob("*.zip")
    archive.write_bytes((data := archive.read_bytes())[:40] + bytes([data[40] ^ 1]) + data[41:])
    assert (compile_in("third"), list(compile_in("fourth"))) == ({}, ["kernel"])
    start(root, build)
    tidy(NodeCache(root))
    assert len(list(root.glob("entry-*"))) == 2
    shutil.rmtree(build)
    tidy(NodeCache(root))
    assert list(root.glob("entry-*")) == []
