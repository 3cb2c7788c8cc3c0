"""vLLM's own selectors have a GPU kernel for every profile that preflight lets through."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from slipway.checkpoint.reader import read_checkpoint
from slipway.core.errors import SlipwayError
from slipway.hub.repo import FolderRepo
from slipway.planning.builds.layout import lay_out
from slipway.planning.engine_support import check_profile
from slipway.settings import Settings
from slipway.submission.model import Profile
from tests.support.large_models import save_large_model
from tools.vllm_python import python_of

pytestmark = pytest.mark.models

GPUS = {"Qwen3-235B-A22B": 4, "Qwen2.5-72B": 2}  # vLLM makes its group for experts only with the first.
CAPABILITIES = (80, 89, 90, 100)


def is_served(profile, checkpoint, capability):
    try:
        check_profile(profile, checkpoint, Settings(gpu_compute_capability=capability / 10))
    except SlipwayError:
        return False
    return True


def test_each_profile_gets_a_gpus_kernel_for_dense_layers_and_for_experts(vllm, tmp_path):
    cases = {}
    for name, gpus in GPUS.items():
        (source := tmp_path / name).mkdir()
        checkpoint = read_checkpoint(FolderRepo(str(save_large_model(source, name))))
        for profile in set(Profile) - {Profile.NONE}:
            config = lay_out(checkpoint, profile).config() | {"num_hidden_layers": 1, "layer_types": None}
            (folder := tmp_path / f"{name}-{profile}").mkdir()
            (folder / "config.json").write_text(json.dumps(config))
            served = (each for each in CAPABILITIES if is_served(profile, checkpoint, each))
            cases |= {(name, profile.value, each): (str(folder), gpus, each) for each in served}
    assert len(cases) == len(GPUS) * (4 * len(CAPABILITIES) - 1)  # Capability 10.0 has no 8-bit integer products.
    python, script = python_of(vllm), Path(__file__).parents[1] / "support/vllm_kernels.py"
    command = [python.executable, "-P", script, json.dumps(list(cases.values()))]
    said = subprocess.run(command, env=python.environment, capture_output=True, text=True, check=True).stdout
    found = dict(zip(cases, map(json.loads, re.findall(r"^kernels: (.*)", said, re.MULTILINE)), strict=True))
    for (name, *case), kernels in found.items():
        assert isinstance(kernels, list), (name, case, kernels)
        assert all(re.search("Marlin|Machete|Cutlass|Triton", kernel) for kernel in kernels), (name, case, kernels)
        assert {kernel.endswith("Experts") for kernel in kernels} == {False, "A22B" in name}, (name, case, kernels)
