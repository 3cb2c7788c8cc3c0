"""Runs under vLLM's own Python. For each line that it reads, it writes what vLLM computes for a build, or its error.

vLLM takes many seconds to import and cannot be started twice, so each build gets a fork.
"""

import json
import os
import signal
import sys
import traceback
from typing import Any

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
os.environ["VLLM_MLA_DISABLE"] = "1"  # The same model, without a kernel that a CPU has only for one size.
os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)
_ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

import vllm.v1.worker.cpu_worker  # noqa: E402, F401
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

from tools.catalog import vllm_products  # noqa: E402

vllm_products.install()
_LONGEST_S = 180
# It would start another Python to look at each family's class, and this fork is already a process of its own.
registry._run_in_subprocess = lambda function: function()


def _compute(folder: str, dtype: str, prompt: list[int], steps: int) -> dict[str, Any]:
    """The tokens that it adds, and the whole distribution after each token but the last."""
    model = LLM(
        folder,
        dtype=dtype,
        max_model_len=128,
        max_num_seqs=1,
        max_logprobs=-1,
        kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.1,
        enable_prefix_caching=False,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},  # Its plain torch code, since a CPU's kernels are not a GPU's.
        language_model_only=True,
    )
    asked = SamplingParams(
        temperature=0, max_tokens=steps, ignore_eos=True, logprobs=-1, prompt_logprobs=-1, detokenize=False
    )
    [result] = model.generate({"prompt_token_ids": prompt}, asked, use_tqdm=False)
    places = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return {
        "added": list(result.outputs[0].token_ids),
        "logprobs": [[place[token].logprob for token in sorted(place)] for place in places],
    }


def _answer(request: dict[str, Any]) -> None:
    signal.alarm(_LONGEST_S)
    try:
        answer = _compute(**request)
    except Exception as error:
        traceback.print_exc()
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        where = traceback.extract_tb(error.__traceback__)[-1].filename.rpartition("site-packages/")[2]
        answer = {"error": f"{type(error).__name__}: {error} (in {where})"}
    print(json.dumps(answer), file=_ANSWERS, flush=True)
    os._exit(0)


for line in sys.stdin:
    if not (child := os.fork()):
        _answer(json.loads(line))
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(json.dumps({"error": f"it ended with code {code}"}), file=_ANSWERS, flush=True)
