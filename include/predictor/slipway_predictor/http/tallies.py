"""Tells the gateway what was done for each request, so that it need read no answer."""

from collections.abc import Sequence

from fastapi import Request, Response

from slipway.serving.access import REQUEST, TALLY, Tally
from slipway_predictor.requests import Answer, Call

_KEPT = 4096


class Progress:
    """Of one request. It adds up as the answer's `usage` does."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._repeats, self._parts = [call.is_repeat for call in calls], [Tally()] * len(calls)
        self.has_begun = False

    def advance(self, place: int, input_tokens: int, output_tokens: int) -> None:
        self._parts[place], self.has_begun = Tally(input_tokens, output_tokens), True

    def finish(self, answers: Sequence[Answer]) -> None:
        self._parts = list(map(_tally, answers))

    @property
    def tally(self) -> Tally:
        prompts = (
            part.input_tokens for part, is_repeat in zip(self._parts, self._repeats, strict=True) if not is_repeat
        )
        _, outputs, empty, cut_off = zip(*self._parts, strict=True)
        return Tally(sum(prompts), sum(outputs), any(empty), any(cut_off))


class Tallies:
    def __init__(self) -> None:
        self._recent: dict[str, Progress] = {}

    def begin(self, request: Request, calls: Sequence[Call]) -> Progress:
        progress = Progress(calls)
        if name := request.headers.get(REQUEST):
            self._recent[name] = request.state.progress = progress
            if len(self._recent) > _KEPT:
                del self._recent[next(iter(self._recent))]
        return progress

    def find(self, name: str) -> Tally:
        """For a request whose caller hung up."""
        return self._recent[name].tally if name in self._recent else Tally()


def with_tally(request: Request, response: Response) -> Response:
    if progress := getattr(request.state, "progress", None):
        response.headers[TALLY] = str(progress.tally)
    return response


def tally_comment(request: Request) -> str:
    """For a stream. It comes before the last event, on which clients hang up."""
    progress = getattr(request.state, "progress", None)
    return f": {TALLY} {progress.tally}\n\n" if progress else ""


def _tally(answer: Answer) -> Tally:
    is_empty = bool(answer.output_tokens) and not (answer.model_output.strip() or answer.calls)
    return Tally(answer.input_tokens, answer.output_tokens, is_empty, answer.finish_reason == "length")
