"""A token's log-probabilities, as a caller gets them."""

import math

from slipway_modeling.tokens import Tokens
from slipway_predictor.asking import TokenLogprob
from slipway_predictor.engines.engine import Scored

_IMPOSSIBLE = -9999.0  # What OpenAI and vLLM give for minus infinity, which JSON lacks.


def spelt(tokens: Tokens, token: int, scored: Scored | None, *, is_end: bool = False) -> TokenLogprob:
    """Alternatives that a grammar rules out are left out."""
    if scored is None:
        return TokenLogprob(tokens.bytes_of(token), None)
    top = [(tokens.bytes_of(other), logprob) for other, logprob in scored.top if logprob > _IMPOSSIBLE]
    logprob = scored.logprob if math.isfinite(scored.logprob) else _IMPOSSIBLE
    return TokenLogprob(tokens.bytes_of(token), logprob, top, is_end)
