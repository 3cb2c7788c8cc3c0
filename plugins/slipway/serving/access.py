"""The tokens with which the gateway and the gate call a predictor, and with which the pages call the gateway."""

import hashlib
import hmac
from typing import NamedTuple, Self

TOKEN = "Slipway-Token"
SUBMISSION = "Slipway-Submission"
"""In a request, which submission is to answer. In an answer, which did."""
ALIAS = "Slipway-Alias"
"""A further name that the request may use for the model: its endpoint's."""
CALLER = "Slipway-Caller"
"""Tells callers apart, so that the queue can be fair."""
REQUEST = "Slipway-Request"
"""The id that the answer is to have. It also asks for a tally."""
TALLY = "Slipway-Tally"
"""A header of a whole answer, and a comment near the end of a stream."""


_PAGE_TOKEN_S = 3600  # A comparison uses one for all of its rounds.


def derived(secret: str, purpose: str) -> str:
    return hmac.new(secret.encode(), purpose.encode(), "sha256").hexdigest()


def service_token(secret: str, service_name: str) -> str:
    """Each service has its own, so that a predictor which was broken into cannot call the others."""
    return derived(secret, f"service {service_name}")


def token_digest(token: str) -> str:
    """All that a predictor is given, so its manifest holds no secret."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()


class PageToken(NamedTuple):
    """Lets Airflow call the gateway for a user, whose rights it has checked. It is sent in place of a key."""

    key_id: int
    """The user's key that has no secret, under which the call is counted."""
    model: str
    """The one submission or arena that it opens."""

    def sign(self, secret: str, now: float) -> str:
        text = f"page:{self.key_id}:{self.model}:{int(now) + _PAGE_TOKEN_S}"
        return f"{text}:{derived(secret, text)}"

    @classmethod
    def read(cls, token: str, secret: str, now: float) -> Self | None:
        """None unless it was signed with that secret, and has not expired."""
        text, _, signature = token.rpartition(":")
        if not (token.isascii() and text.startswith("page:") and hmac.compare_digest(signature, derived(secret, text))):
            return None
        _, key_id, model, expires = text.split(":")
        return cls(int(key_id), model) if now < int(expires) else None


class Tally(NamedTuple):
    """What a predictor did for one request."""

    input_tokens: int = 0
    output_tokens: int = 0
    is_empty: bool = False
    is_cut_off: bool = False

    def __str__(self) -> str:
        return " ".join(str(int(each)) for each in self)

    @classmethod
    def read(cls, text: str | bytes) -> Self:
        input_tokens, output_tokens, is_empty, is_cut_off = map(int, text.split())
        return cls(input_tokens, output_tokens, bool(is_empty), bool(is_cut_off))
