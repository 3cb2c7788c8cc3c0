"""With more cores, several tensors, layers or files are on their way at once."""

import threading
from contextlib import contextmanager

import pytest
import torch

from slipway.core.errors import Code, SlipwayError
from slipway.hub.repo import FolderRepo
from slipway.storage.formats import Manifest
from slipway.storage.store import FolderStore
from slipway.submission.model import Profile
from slipway_quantizer.build import build
from slipway_quantizer.layerwise import read_ahead
from slipway_quantizer.layerwise.rounding import TorchRounder
from tests.support.models import save_model
from tests.support.repos import contents, quantized

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("source"), num_hidden_layers=6, max_shard_size="400KB")


class Meeting:
    """Nobody goes on until three have come."""

    def __init__(self):
        self._threads, self.has_met = set(), threading.Event()

    def attend(self):
        self._threads.add(threading.get_ident())
        if len(self._threads) >= 3:
            self.has_met.set()
        assert self.has_met.wait(60)


@pytest.mark.parametrize("measure", [False, True])
def test_four_cores_read_and_write_three_at_once_and_store_the_same_bytes(measure, source, tmp_path, monkeypatch):
    reading, writing = Meeting(), Meeting()

    class Repo(FolderRepo):
        def read_into(self, name, start, buffer):
            if threading.current_thread().name.startswith("read"):
                reading.attend()
            super().read_into(name, start, buffer)

    class Store(FolderStore):
        def create(self, name):
            if name.endswith(".safetensors"):
                writing.attend()
            return super().create(name)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    expected = contents(quantized(source, tmp_path / "one", measure=measure))
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    build(Repo(str(source)), Store(tmp_path / "four"), Profile.W8A16, measure=measure)
    assert (reading.has_met.is_set(), writing.has_met.is_set()) == (True, True)
    assert contents(tmp_path / "four") == expected


@pytest.mark.parametrize("options", [{}, {"measure": True, "calibrate": True}], ids=["streamed", "calibrated"])
@pytest.mark.parametrize("failing", [1, 3, 6])
def test_one_lanes_failure_is_raised_and_a_retry_ends_with_the_same_bytes(
    failing, options, source, tmp_path, monkeypatch
):
    class Store(FolderStore):
        @contextmanager
        def create(self, name):
            with super().create(name) as write:
                yield write
                if name.startswith(f"model-{failing:05}"):
                    raise OSError(28, "No space left on device")

    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    with pytest.raises(SlipwayError, match="No space") as raised:
        build(FolderRepo(str(source)), Store(tmp_path / "retried"), Profile.W4A16, **options)
    assert raised.value.code is Code.STORAGE_UNAVAILABLE
    assert not list((tmp_path / "retried").glob("*unfinished"))
    retried, whole = (contents(quantized(source, tmp_path / name, "w4a16", **options)) for name in ("retried", "whole"))
    assert retried == whole


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("profile", ["w8a16", "fp8", "w4a16"])
def test_a_gpus_rounder_builds_and_measures_the_same_on_a_cpu(profile, dtype, tmp_path, monkeypatch):
    source = save_model(tmp_path / "source", "mixtral", dtype=dtype)
    expected = contents(quantized(source, tmp_path / "numpy", profile, device="cpu", measure=True))
    monkeypatch.setattr(read_ahead, "rounder_for", lambda device, *rest: TorchRounder(*rest, torch, device))
    monkeypatch.setattr(TorchRounder, "_BLOCK_BYTES", 20_000)
    found = contents(quantized(source, tmp_path / "torch", profile, device="cpu", measure=True))
    ours, theirs = (Manifest.read(each.pop("manifest.json")) for each in (found, expected))
    assert (found, ours.measurements) == (expected, theirs.measurements)
    assert ours.layer_errors == pytest.approx(theirs.layer_errors, abs=2e-5)
