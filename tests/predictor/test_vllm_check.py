"""The inspector where vLLM is installed, as it is in the predictor's image."""

import json
import shutil
import subprocess
import sysconfig

import pytest

from slipway.planning.plan import CacheNeed
from slipway.provider.operators.pod_log import POD_LOG_LINES
from tests.support.models import edit_json
from tests.support.prequantized import CONFIGS
from tools.vllm_python import python_of

pytestmark = pytest.mark.models

# One process takes all cases, since vLLM is slow to import. Slipway's own libraries come after vLLM's.
ASK = """
import json, logging, site, sys
site.addsitedir(sys.argv[1])
from pathlib import Path
from slipway.core.errors import SlipwayError
from slipway_predictor.inspection import vllm_check, cli

sys.argv[1:], cases = json.loads(sys.argv[2]), json.loads(sys.argv[3])
cli.main()
said = {}
for name, (folder, *check) in cases.items():
    try:
        said[name] = vllm_check.ask_vllm(Path(folder), "acme/chat", vllm_check.VllmCheck(*check))
    except SlipwayError as error:
        said[name] = f"{error.code.owner} {error.message}"
vllm_check._SOUND_CONFIG["model_type"] = "unknown"  # As where vLLM refuses everything.
said["broken"] = vllm_check.ask_vllm(Path(cases["window"][0]), "acme/chat", vllm_check.VllmCheck(9999, 1))
print(json.dumps(said))
"""


def test_vllm_is_asked_about_the_window_the_gpus_and_the_quantization(vllm, tiny_llama, tmp_path):
    def configured(name, **changes):
        edit_json((folder := shutil.copytree(tiny_llama, tmp_path / name)) / "config.json", **changes)
        return str(folder)

    cases = {
        "window": (configured("window", seq_length=512), 1088, 1),  # A key that transformers ignores.
        "gpus": (str(tiny_llama), 1088, 8),
        "bits": (configured("bits", quantization_config=CONFIGS["gptq"] | {"bits": 7}), 1088, 1),
        "desc_act": (configured("desc_act", quantization_config=CONFIGS["gptq"] | {"desc_act": True}), 1088, 1),
        "gptq": (configured("gptq", quantization_config=CONFIGS["gptq"]), 1088, 1),
    }
    python, sound = python_of(vllm), [str(tiny_llama), "--profile=w8a16", "--vllm-window=1088", "--vllm-gpus=2"]
    sound += ["--vllm-plan-for=1", "--vllm-plan-for=2", "--vllm-plan-for=64"]
    command = [python.executable, "-c", ASK, sysconfig.get_path("purelib"), json.dumps(sound), json.dumps(cases)]
    done = subprocess.run(command, env=python.environment, capture_output=True, text=True)
    assert (done.returncode, "and tensor parallelism 2" in done.stderr) == (0, True), done.stderr
    one, two = CacheNeed.all_in("\n".join(done.stderr.splitlines()[-POD_LOG_LINES:]))
    assert (one.further_bytes, "cannot plan the cache for 64 GPUs" in done.stderr) == (2 * two.further_bytes, True)
    said = json.loads(done.stdout.splitlines()[-1])
    assert (said.pop("gptq"), said.pop("broken")) == (None, None)
    causes = {"window": "seq_length", "gpus": "divisible", "bits": "bits", "desc_act": "desc_act"}
    for name, cause in causes.items():
        assert said[name].startswith("submitter vLLM cannot serve acme/chat."), said
        assert cause in said[name]
