"""Builds a response, and the events that a stream of it has. A whole response is built the same way."""

import json
from collections.abc import Callable
from typing import Any

from slipway.chat import protocol
from slipway.chat.messages import is_json
from slipway_predictor.http.openai.choices import message_logprobs, schema_error
from slipway_predictor.http.openai.request import Head
from slipway_predictor.requests import Answer, CallPiece, Delta

# For each kind of item that has text: the start of its id, its own keys, and its one part.
_ITEMS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "reasoning": ("rs", {"summary": []}, {"type": "reasoning_text"}),
    "message": ("msg", {"role": "assistant"}, {"type": "output_text", "annotations": []}),
}


class ResponseWriter:
    def __init__(self, head: Head, asked: dict[str, Any], without_cue: Callable[[str], str]) -> None:
        """`asked`: the request's parameters that a response repeats."""
        own = {"id": f"resp_{head.id}", "object": "response", "created_at": head.created, "model": head.model}
        begun: dict[str, Any] = {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
        self.response: dict[str, Any] = asked | own | begun
        self._id, self._without_cue = head.id, without_cue
        self._item: dict[str, Any] | None = None
        self._logprobs: list[dict[str, Any]] = []
        """Those that wait for text to go with."""
        self._texts: list[str] = []
        """Of the item that is open."""
        self._events: list[str] = []
        self._sequence = 0
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)

    def take_events(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

    def add(self, delta: Delta) -> None:
        self._logprobs += message_logprobs(delta.logprobs)
        if delta.reasoning:
            self._extend("reasoning", delta.reasoning)
        if text := delta.text if self._is_in("message") else self._without_cue(delta.text):
            self._extend("message", text)
        for piece in delta.calls:
            self._extend_call(piece)

    def finish(self, answer: Answer) -> None:
        status = "completed" if answer.finish_reason == "stop" else "incomplete"
        if self._logprobs if self._is_in("message") else not answer.calls:
            self._extend("message", "")
        self._close(status)
        usage = {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        }
        details = None if status == "completed" else {"reason": "max_output_tokens"}
        self.response |= {"status": status, "incomplete_details": details, "usage": usage} | schema_error(answer)
        self._emit(status, response=self.response)

    def fail(self, message: str) -> None:
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": message}}
        self._emit("failed", response=self.response)

    def _is_in(self, kind: str) -> bool:
        return self._item is not None and self._item["type"] == kind

    def _extend(self, kind: str, text: str) -> None:
        if not self._is_in(kind):
            prefix, keys, part = _ITEMS[kind]
            item = self._open(prefix, {"type": kind, "content": []} | keys)
            item["content"].append(part | {"text": ""} | ({"logprobs": []} if kind == "message" else {}))
            self._emit_in_part("content_part.added", part=item["content"][0])
        assert self._item
        [part], more = self._item["content"], {}
        self._texts.append(text)
        if kind == "message":
            more, self._logprobs = {"logprobs": self._logprobs}, []
            part["logprobs"] += more["logprobs"]
        self._emit_in_part(f"{part['type']}.delta", delta=text, **more)

    def _extend_call(self, piece: CallPiece) -> None:
        if piece.is_first:
            self._open("fc", {"type": "function_call", "call_id": piece.id, "name": piece.name, "arguments": ""})
        self._texts.append(piece.arguments)
        self._emit_in_item("function_call_arguments.delta", delta=piece.arguments)

    def _open(self, prefix: str, keys: dict[str, Any]) -> dict[str, Any]:
        self._close("completed")
        place = len(self.response["output"])
        self._item = {"id": f"{prefix}_{self._id}{place}", "status": "in_progress"} | keys
        self._emit("output_item.added", output_index=place, item=self._item)
        return self._item

    def _close(self, status: str) -> None:
        if not (item := self._item):
            return
        for part in item.get("content", ()):
            part["text"], self._texts = "".join(self._texts), []
            self._emit_in_part(
                f"{part['type']}.done", **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
            self._emit_in_part("content_part.done", part=part)
        if self._is_in("function_call"):
            item["arguments"], self._texts = "".join(self._texts), []
            status = "completed" if is_json(item["arguments"]) else "incomplete"
            self._emit_in_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        item["status"] = status
        self._emit("output_item.done", output_index=len(self.response["output"]), item=item)
        self.response["output"].append(item)
        self._item = None

    def _emit_in_part(self, kind: str, **keys: object) -> None:
        self._emit_in_item(kind, content_index=0, **keys)

    def _emit_in_item(self, kind: str, **keys: object) -> None:
        assert self._item
        self._emit(kind, item_id=self._item["id"], output_index=len(self.response["output"]), **keys)

    def _emit(self, kind: str, **keys: object) -> None:
        event = {"type": f"response.{kind}", "sequence_number": self._sequence} | keys
        self._events.append(protocol.as_event(json.dumps(event), f"response.{kind}"))
        self._sequence += 1
