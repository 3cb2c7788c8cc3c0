"""Preflight's estimate of the cache, and the inspector's use of vLLM's own planning, on ten published shapes."""

import json
import subprocess
import sysconfig

import pytest

from slipway.planning.plan import LARGE_BATCH, SMALL_BATCH, CacheNeed
from slipway.planning.sizing import GIB, estimate_cache, size_service, with_cache_needs
from slipway.settings import Settings
from tests.support.large_models import LARGE, save_large_model
from tests.support.submitting import check
from tools.vllm_python import python_of

pytestmark = pytest.mark.models

# In one process, since vLLM is slow to import.
ASK = """
import json, site, sys
site.addsitedir(sys.argv[1])
from vllm.model_executor.models import registry
from slipway_predictor.inspection import vllm_cache

registry._run_in_subprocess = lambda function: function()
for case in json.loads(sys.argv[2]):
    print(vllm_cache._plan(*case).as_log_line())
"""


def test_the_estimate_is_close_to_vllms_own_plan_and_a_service_starts_by_that(vllm, tmp_path):
    cases, roomy = [], Settings(gpu_memory_gib=131)
    for number, name in enumerate(LARGE):
        (folder := tmp_path / str(number)).mkdir()
        save_large_model(folder, name)
        longest = 4096 if name == "DeepSeek V3" else 32_768
        for window, gpus in ((1088, 1), (longest, 1), (longest, 2)):
            params = {"max_input_tokens": window - 64, "max_output_tokens": 64, "best_of": 1}
            plan = check(folder, roomy, generation_params=params).accepted()
            cases.append((name, plan, [str(folder), window, gpus]))
    python, asked = python_of(vllm), json.dumps([case for *_, case in cases])
    command = [python.executable, "-c", ASK, sysconfig.get_path("purelib"), asked]
    done = subprocess.run(command, env=python.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for (name, plan, (_, window, gpus)), theirs in zip(cases, CacheNeed.all_in(done.stdout), strict=True):
        ours = estimate_cache(plan, gpus)
        pairs = [(ours.first_bytes[tokens], size) for tokens, size in theirs.first_bytes.items()]
        for estimated, planned in (*pairs, (ours.further_bytes, theirs.further_bytes)):
            assert planned - GIB / 16 <= estimated <= 1.2 * planned + GIB / 16, (name, window, gpus)
        assert not plan.build("model").state_bytes or ours.block_bytes >= theirs.block_bytes
        if (name, window, gpus) == ("Gemma 4 31B", 32_768, 1):  # Unquantized, it has room for only the small batch.
            assert theirs.first_bytes[LARGE_BATCH.tokens] > 15 * GIB
            unquantized = plan.build("model").model_copy(update={"gpu_bytes": 2 * plan.build("model").parameters})
            sized = with_cache_needs(plan.model_copy(update={"builds": (unquantized,)}), (theirs,), Settings())
            assert ((size := size_service(sized, Settings())).gpus, size.batch) == (1, SMALL_BATCH)
