"""Reads a reply that is streamed in KServe's form."""

from collections.abc import Callable, Iterable

from slipway.chat.protocol import Prediction, StreamEvent
from slipway.core.errors import Code, SlipwayError


def read_reply(events: Iterable[str], on_text: Callable[[str], None]) -> Prediction:
    remedy = "Try again, or look at its log."
    for data in events:
        if (event := StreamEvent.model_validate_json(data)).prediction:
            return event.prediction
        if event.error:
            raise SlipwayError(Code.BAD_REPLIES, event.error, remedy)
        on_text(event.text or "")
    raise SlipwayError(Code.CLUSTER_NOT_READY, "The stream ended before the reply did.", remedy)
