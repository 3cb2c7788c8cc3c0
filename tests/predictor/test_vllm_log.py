import pytest

from slipway.core.errors import Code
from slipway_predictor.engines.vllm_engine import VllmLog

CRASH = "(Worker_TP0 pid=7) ERROR [core.py:1] KeyError: the cause"
HARMLESS = "ERROR [importing.py:1] ImportError: libcuda.so.1: cannot open shared object file"
LOGS = {
    "a harmless traceback while it starts": [HARMLESS, "(APIServer pid=1) INFO Resolved architecture", CRASH],
    "one in the worker that crashes later": [f"(Worker_TP0 pid=7) {HARMLESS}", "(Worker_TP0 pid=7) INFO Loaded", CRASH],
    "a warning that names an error": ["(Worker_TP0 pid=7) WARNING ImportError: no flash_attn", CRASH],
    "another rank goes on, and then fails": [
        CRASH,
        "(Worker_TP1 pid=8) INFO Loading weights took 3 seconds",
        "(Worker_TP1 pid=8) ERROR RuntimeError: NCCL error: remote process exited",
    ],
    "it logs its shutdown": [CRASH, "(Worker_TP0 pid=7) INFO Shutting down", "RuntimeError: Engine core failed"],
}


@pytest.mark.parametrize("situation", LOGS)
def test_the_cause_of_an_exit_is_the_first_error_that_a_process_did_not_get_over(situation):
    log = VllmLog()
    for line in LOGS[situation]:
        log.add(line)
    error = log.explain_exit(1)
    assert (error.code, error.message.splitlines()[0]) == (
        Code.MODEL_CRASHED,
        "vLLM exited with code 1. KeyError: the cause",
    )
