"""Reads one reply's calls, from where the first begins, and decides how much of them a stream may have."""

import json
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from regex import escape

from slipway.chat.messages import Tool, ToolCall
from slipway.chat.prompts.template_calls import CALL_ID_CHARS
from slipway_predictor.calls.arguments import Keys, Literals, Tagged, read_whole
from slipway_predictor.calls.cursor import Cursor, NotACallError, Reading
from slipway_predictor.calls.forms import FORMS, Form, Notation
from slipway_predictor.calls.places import Place, Schema
from slipway_predictor.requests import CallPiece

HELD_CHARS = 64
"""A stream gets a call once its arguments are this long. A shorter one that turns out broken is only text."""
_ID_LETTERS = string.ascii_letters + string.digits
_STRAY = tuple(",:}])\"'")
_SAMPLE_TOOL = {
    "name": "get_weather",
    "description": "Gets the weather.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "A city."},
            "days": {"type": "integer", "description": "How many days."},
        },
        "required": ["city", "days"],
    },
}


class Calling(NamedTuple):
    """What one request says about its reply's calls."""

    form: Form
    tools: Sequence[Tool]
    is_constrained: bool = False
    """A grammar makes the model write JSON. Such a call can only be cut off, and is then returned as it is."""
    only_one: bool = False
    checks: Mapping[str, Schema] = {}
    """By a tool's name, the schema that its finished calls must be checked against."""


@dataclass
class _Call:
    start: int
    name: str = ""
    id: str = field(default_factory=lambda: "".join(secrets.choice(_ID_LETTERS) for _ in range(CALL_ID_CHARS)))
    pieces: list[str] = field(default_factory=list)
    """Without the last brace. Until a stream has that, its arguments are not JSON, and nothing can act on them."""
    length: int = 0
    sent: int = 0
    has_arguments: bool = False
    """They are whole."""

    def as_call(self) -> ToolCall:
        return ToolCall(self.id, self.name, "".join(self.pieces) + "}" * self.has_arguments)


class Read(NamedTuple):
    calls: list[ToolCall]
    prose: str
    """What stood between and after the calls."""
    broken_from: int | None = None
    """From this place on, what was written is text."""


class CallReader:
    """Calls stand or fall together, but for those before one that a stream has begun, which cannot be taken back."""

    def __init__(self, calling: Calling) -> None:
        self._calling, self._form, self._cursor = calling, calling.form, Cursor()
        self._tools = {tool["name"]: tool for tool in calling.tools}
        self._calls: list[_Call] = []
        self._prose: list[tuple[int, str]] = []
        self._literals = Literals(self._cursor, self._write, self._form)
        self._reading, self._is_broken = self._reply(), False
        self._begun = -1
        """The last call that a stream may have. Those before it stand."""
        self._closed = 0
        """How many a stream has whole."""

    @property
    def has_begun(self) -> bool:
        return self._begun >= 0

    def add(self, text: str) -> None:
        if not self._is_broken:
            self._cursor.add(text)
            try:
                next(self._reading, None)
            except NotACallError:
                self._is_broken = True

    def end(self, *, is_cut_off: bool) -> Read:
        was_broken, self._cursor.has_ended = self._is_broken, True
        self.add("")
        if self._calling.is_constrained and not was_broken and (calls := self._kept(len(self._calls))):
            return Read(calls, "")
        # Where strings are not escaped, what looks like the end of a call may be the middle of a value.
        if not self._is_broken and (self._form.is_json or not is_cut_off):
            return Read(self._kept(len(self._calls)), self._prose_before(self._cursor.place))
        start = self._calls[self._begun].start if self._begun > 0 else 0
        return Read(self._kept(max(self._begun, 0)), self._prose_before(start), start)

    def take_new(self, standing: Sequence[ToolCall] | None = None) -> list[CallPiece]:
        """What a stream lacks: so far, or of the calls that are `standing` at the end."""
        whole = max(self._begun, 0) if standing is None else len(standing)
        pieces = []
        for index in range(self._closed, self._begun + 1 if standing is None else whole):
            call, is_last = self._calls[index], index < whole
            if text := "".join(call.pieces[call.sent :]) + "}" * (is_last and call.has_arguments):
                pieces.append(CallPiece(index, call.id, call.name, text, is_first=not call.sent))
            call.sent = len(call.pieces)
        self._closed = max(self._closed, whole)
        return pieces

    def _kept(self, count: int) -> list[ToolCall]:
        calls = [call.as_call() for call in self._calls[:count] if call.name and call.pieces]
        return calls[:1] if self._calling.only_one else calls

    def _prose_before(self, place: int) -> str:
        return " ".join(text for start, text in self._prose if start < place)

    def _write(self, text: str) -> None:
        (call := self._calls[-1]).pieces.append(text)
        call.length += len(text)
        calling = self._calling
        # A later call would close the earlier ones, so it waits if they have yet to be checked.
        may_begin = len(self._calls) == 1 or not (calling.only_one or calling.checks)
        if call.name and may_begin and (calling.is_constrained or call.length >= HELD_CHARS):
            self._begun = len(self._calls) - 1

    def _reply(self) -> Reading[None]:
        cursor, form = self._cursor, self._form
        while True:
            start = cursor.place
            head = yield from cursor.expect(rf"\s*{form.head}")
            if form.notation is Notation.NAMED_JSON:
                yield from self._named_calls(start)
            else:
                self._calls.append(_Call(start, head["name"]))
                yield from self._arguments()
            yield from cursor.expect(form.tail)
            if not (yield from self._has_another()):
                return

    def _has_another(self) -> Reading[bool]:
        cursor, form = self._cursor, self._form
        if form.spelling.last.strip().startswith("<"):
            yield from cursor.take(rf"\s*{escape(form.spelling.last.strip())}")
        if (yield from cursor.take(r"\s*\Z")):
            return False
        if (yield from cursor.peek(rf"\s*{form.head}")):
            return True
        start, pieces = cursor.place, list[str]()
        opening = yield from cursor.until("|".join(map(escape, form.openings)) or "(?!)", pieces.append)
        prose = "".join(pieces).strip()
        if prose.startswith(_STRAY) or any(mark in prose for mark in form.marks):
            raise NotACallError
        self._prose += [(start, prose)] if prose else []
        return bool(opening)

    def _arguments(self) -> Reading[None]:
        call, form = self._calls[-1], self._form
        if call.name not in self._tools:
            raise NotACallError
        place = Place(self._tools[call.name].get("parameters") or {"properties": {}})
        if form.tags:
            yield from Tagged(self._cursor, self._write, form, form.tags).members(place)
        else:
            opening, closing = "()" if form.notation is Notation.PYTHON else "{}"
            yield from self._cursor.expect(rf"\s*{escape(opening)}")
            yield from self._literals.members(place, closing=closing)
        call.has_arguments = True

    def _named_calls(self, start: int) -> Reading[None]:
        """One object, or a list of them."""
        is_list, is_first = (yield from self._cursor.take(r"\s*\[")), True
        while is_first or (is_list and (yield from self._literals.has_more("]", is_first=False))):
            self._calls.append(call := _Call(start if is_first else self._cursor.place))
            yield from self._named_call(call)
            if not (call.has_arguments and call.name in self._tools):
                raise NotACallError
            is_first = False

    def _named_call(self, call: _Call, *, is_inner: bool = False) -> Reading[None]:
        """Any other key may be an argument that a misplaced brace has left outside."""
        cursor, literals, keys = self._cursor, self._literals, Keys(lambda _: None, is_checked=False)
        yield from cursor.expect(r"\s*\{")
        while (yield from literals.has_more("}", is_first=not keys.seen)):
            keys.add(key := (yield from literals.text()), anything := Place({}))
            yield from cursor.expect(r"\s*:")
            if key == "name" and not call.name:
                call.name = yield from literals.text()
                if call.name not in self._tools:
                    raise NotACallError
            elif key in ("type", "id"):
                yield from literals.text()
            elif key == "function" and not is_inner:
                yield from self._named_call(call, is_inner=True)
            elif key not in ("arguments", "parameters") or call.has_arguments:
                raise NotACallError
            elif (yield from cursor.take(r"\s*\{")):
                yield from literals.members(anything)
                call.has_arguments = True
            else:  # As in OpenAI's API, a string holds them.
                whole = read_whole((yield from literals.text()), lambda inner: inner.value(Place({})), self._form)
                if not whole.startswith("{"):
                    raise NotACallError
                self._write(whole[:-1])
                call.has_arguments = True


def find_form(write_call: Callable[[Tool, ToolCall], str]) -> Form | None:
    """The one that reads back a call as the model's template has written it."""

    def write(**arguments: object) -> str:
        return write_call(_SAMPLE_TOOL, ToolCall("a" * CALL_ID_CHARS, "get_weather", json.dumps(arguments)))

    plain, odd = {"city": "Oslo", "days": 2}, {"city": "a\\n", "days": None}
    written, written_oddly = write(**plain), write(**odd)
    forms = [form for form in FORMS if _first_arguments(form, written) == plain]
    # Of a form's versions, the one that is spelt as the template does.
    forms.sort(key=lambda form: not (form.tags and form.tags.opening.format(key="city", is_string="true") in written))
    if not forms:
        return None
    escapes = forms[0].notation is not Notation.PYTHON or _first_arguments(forms[0], written_oddly) == odd
    return forms[0]._replace(writes_python="None" in written_oddly, escapes_strings=escapes)


def _first_arguments(form: Form, written: str) -> object:
    starts = [written.index(opening) for opening in form.openings + form.first_openings if opening in written]
    reader = CallReader(Calling(form, [_SAMPLE_TOOL]))
    reader.add(written[min(starts, default=len(written)) :])
    calls = reader.end(is_cut_off=False).calls
    return json.loads(calls[0].arguments) if calls else None
