"""The model's own defaults, for what a submission with the formatter `native` leaves open."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from slipway.checkpoint.family.dimensions import text_config
from slipway.checkpoint.reader import Checkpoint
from slipway.checkpoint.sampling import Sampling
from slipway.planning.plan import Plan
from slipway.planning.sizing import fewest_gpus, has_room_to_spare
from slipway.planning.workload import STANDARD_INPUT_TOKENS, STANDARD_OUTPUT_TOKENS
from slipway.settings import Settings
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Policy, Submission

_INPUT, _OUTPUT = "max_input_tokens", "max_output_tokens"
# vLLM refuses a window that is longer than the least of these.
_WINDOW_KEYS = ("n_positions", "max_seq_len", "seq_length", "model_max_length", "max_sequence_length", "max_seq_length")


def with_own_defaults(submission: Submission, sampling: Sampling, window: int, policy: Policy) -> Submission:
    """The limits start at the gate's standard size, which decides the GPUs. `widen_limits` raises them later."""
    given = submission.generation_params.given
    best_of = given.get("best_of") or min(
        GenerationParams().best_of if submission.reward_repo else 1, policy.max_best_of
    )
    wants_sampling = best_of > 1 or given.keys() & {"top_p", "top_k", "min_p"}
    greedy = {"temperature": 0.0} if sampling.is_greedy and not wants_sampling else {}
    standard = given.get(_INPUT, STANDARD_INPUT_TOKENS) + given.get(_OUTPUT, STANDARD_OUTPUT_TOKENS)
    limits = share_window(min(window, standard), given, policy)
    return submission.with_params(**sampling.params | greedy | {"best_of": best_of} | given | limits)


def widen_limits(plan: Plan, asked: GenerationParams, window: int, settings: Settings) -> Plan:
    """Raises the limits that were left open as far as the window allows, on the GPUs that the plan has anyway."""
    params, gpus = plan.submission.generation_params, fewest_gpus(plan, settings)
    fixed = {name: getattr(params, name) for name in (_INPUT, _OUTPUT) if name in asked.given}

    def with_window(tokens: int) -> Plan:
        return plan.model_copy(
            update={"submission": plan.submission.with_params(**share_window(tokens, fixed, settings))}
        )

    wider = range(params.window + 1, min(window, settings.max_input_tokens + settings.max_output_tokens) + 1)
    fitting = bisect_left(wider, True, key=lambda tokens: not has_room_to_spare(with_window(tokens), gpus, settings))
    return with_window(wider[fitting - 1]) if fitting else plan


def share_window(window: int, given: Mapping[str, Any], policy: Policy) -> dict[str, int]:
    """A limit that is open gets what the other leaves. If both are, the reply gets a quarter."""
    input_tokens, output_tokens = given.get(_INPUT), given.get(_OUTPUT)
    if output_tokens is None:
        least = max(1, min(STANDARD_OUTPUT_TOKENS, window // 4))
        if input_tokens and window - input_tokens >= least:
            output_tokens = window - input_tokens
        else:
            quarter = min(window // 4, window - STANDARD_INPUT_TOKENS)
            output_tokens = max(least, quarter, window - policy.max_input_tokens)
        output_tokens = min(output_tokens, policy.max_output_tokens)
    input_tokens = input_tokens or max(1, min(window - output_tokens, policy.max_input_tokens))
    return {_INPUT: input_tokens, _OUTPUT: output_tokens}


def default_window(checkpoint: Checkpoint) -> int:
    assert checkpoint.dimensions
    others = (text_config(checkpoint.config).get(key) for key in _WINDOW_KEYS)
    return min([checkpoint.dimensions.window, *(size for size in others if type(size) is int and size > 0)])
