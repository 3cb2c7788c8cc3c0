"""Turns a call's arguments into JSON as they are written, whatever their notation. Numbers keep their digits."""

import json
import re
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress

from regex import escape

from slipway_predictor.calls.cursor import Cursor, NotACallError, Reading, Write
from slipway_predictor.calls.forms import GEMMA_QUOTE, Form, Notation, Tags
from slipway_predictor.calls.places import Place

MAX_DEPTH = 64
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_WORDS = {"null": "null", "true": "true", "false": "false", "None": "null", "True": "true", "False": "false"}
_WORD = r"[-+.\w]+"
_JSON_ESCAPE = r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'
_PYTHON_ESCAPE = r"(?s)\\(?:x(?P<code>[0-9a-fA-F]{2})|U(?P<code>[0-9a-fA-F]{8})|(?P<quote>'))"
_GEMMA_QUOTE = escape(GEMMA_QUOTE)
_LONGEST_SCALAR = 64


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Literals:
    """JSON, with Python's words and quotes, raw line ends in strings, and Gemma's keys and strings."""

    def __init__(self, cursor: Cursor, write: Write, form: Form) -> None:
        self._cursor, self._write, self._form = cursor, write, form

    def value(self, place: Place, depth: int = 1) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise NotACallError
        start = (yield from self._cursor.expect(rf"\s*({_GEMMA_QUOTE}|[\"'\[{{]|{_WORD})"))[1]
        if start == "{":
            yield from self.members(place, depth)
            self._write("}")
        elif start == "[":
            yield from self._items(place, depth)
        elif start in ('"', "'", GEMMA_QUOTE):
            self._write('"')
            yield from self._string(start, self._write, may_escape=self._form.escapes_strings or depth > 2)
            self._write('"')
        else:
            self._write(_scalar(start))

    def members(self, place: Place, depth: int = 1, closing: str = "}") -> Reading[None]:
        """From after the opening bracket. It writes all but the closing brace."""
        keys = Keys(self._write, is_checked=depth == 1 and not self._form.is_json)
        while (yield from self.has_more(closing, is_first=not keys.seen)):
            keys.add(key := (yield from self._key(place, is_keyword=closing == ")")), place)
            yield from self.value(place.at(key), depth + 1)

    def has_more(self, closing: str, *, is_first: bool) -> Reading[bool]:
        """Takes the comma, or else the closing bracket."""
        if (yield from self._cursor.take(rf"\s*{escape(closing)}")):
            return False
        if not is_first:
            yield from self._cursor.expect(r"\s*,")
        return True

    def text(self) -> Reading[str]:
        """One whole string."""
        pieces: list[str] = []
        yield from self._string((yield from self._cursor.expect(rf"\s*({_GEMMA_QUOTE}|[\"'])"))[1], pieces.append)
        text: str = json.loads(f'"{"".join(pieces)}"')
        if any(unicodedata.category(character) == "Cs" for character in text):  # It could not be sent on.
            raise NotACallError
        return text

    def _items(self, place: Place, depth: int) -> Reading[None]:
        self._write("[")
        count = 0
        while (yield from self.has_more("]", is_first=not count)):
            self._write(", " if count else "")
            yield from self.value(place.at(min(count, MAX_DEPTH)), depth + 1)
            count += 1
        self._write("]")

    def _key(self, place: Place, *, is_keyword: bool) -> Reading[str]:
        cursor = self._cursor
        if is_keyword:
            return str((yield from cursor.expect(r"\s*([\w.$-]+)\s*="))[1])
        if self._form.notation is not Notation.GEMMA or (yield from cursor.peek(rf"\s*{_GEMMA_QUOTE}")):
            key = yield from self.text()
            yield from cursor.expect(r"\s*:")
            return key
        key = str((yield from cursor.expect(r"([^:,{}<]{0,256}):"))[1])
        bare = key.strip().strip('"')
        if key == bare or place.lists(key):
            return key
        if place.lists(bare):
            return bare
        raise NotACallError  # Only the schema can tell whether the space or the quotes are a part of it.

    def _string(self, quote: str, write: Write, *, may_escape: bool = True) -> Reading[None]:
        cursor = self._cursor
        end = _GEMMA_QUOTE if quote == GEMMA_QUOTE else rf"{quote}|(?=\\)"
        while not (yield from cursor.through(end, lambda text: write(_escaped(text))))[0]:
            if not may_escape:
                raise NotACallError
            if found := (yield from cursor.take(_JSON_ESCAPE)):
                write(found[0])
                continue
            found = yield from cursor.expect(_PYTHON_ESCAPE)
            # Between double quotes, only Python would read it so.
            is_python = quote == "'" or self._form.notation is Notation.PYTHON
            if not is_python or (code := int(found["code"] or "27", 16)) > sys.maxunicode:
                raise NotACallError
            write(json.dumps(chr(code))[1:-1])


class Keys:
    """Writes an object's keys. One that comes twice makes the call ambiguous.

    Where strings are not escaped, so does one that the tool does not have: it may be a part of the value before it.
    """

    def __init__(self, write: Write, *, is_checked: bool) -> None:
        self._write, self._is_checked = write, is_checked
        self.seen: set[str] = set()
        write("{")

    def add(self, key: str, place: Place) -> None:
        if key in self.seen or (self._is_checked and self.seen and not place.expects(key)):
            raise NotACallError
        self._write(f'{", " if self.seen else ""}"{_escaped(key)}": ')
        self.seen.add(key)


class Tagged:
    """Arguments between tags. The text does not show a value's type, so the schema decides."""

    def __init__(self, cursor: Cursor, write: Write, form: Form, tags: Tags) -> None:
        self._cursor, self._write, self._form, self._tags = cursor, write, form, tags
        self._closing = escape(tags.closing)
        self._padding = f"(?:{escape(tags.padding)})?"

    def members(self, place: Place) -> Reading[None]:
        """It writes all but the closing brace."""
        keys = Keys(self._write, is_checked=True)
        while opening := (yield from self._cursor.take(rf"\s*{self._tags.pattern}")):
            keys.add(key := opening["key"], place)
            yield from self._cursor.take(self._padding)
            said, own = opening.groupdict().get("is_string"), place.at(key)
            if said == "false" or not (said or "string" in own.kinds or not own.kinds):
                yield from Literals(self._cursor, self._write, self._form).value(own, 2)
                yield from self._cursor.expect(rf"\s*{self._closing}")
            elif not said and (yield from self._may_be_literal(own)):
                pieces: list[str] = []
                yield from self._raw(pieces.append)
                self._write(self._literal("".join(pieces), own) or f'"{_escaped("".join(pieces))}"')
            else:
                place = place.given(key, (yield from self._string()))

    def _may_be_literal(self, place: Place) -> Reading[bool]:
        starts = [start for kind, start in (("array", r"\["), ("object", r"\{")) if kind in place.kinds]
        starts += [rf"{_WORD}{self._padding}{self._closing}"] if place.kinds - {"string", "array", "object"} else []
        return bool(starts and (yield from self._cursor.peek("|".join(starts))))

    def _string(self) -> Reading[str]:
        """Returns its start, which is all of a union's tag."""
        start = ""

        def write(text: str) -> None:
            nonlocal start
            start += text[: _LONGEST_SCALAR - len(start)]
            self._write(_escaped(text))

        self._write('"')
        yield from self._raw(write)
        self._write('"')
        return start

    def _raw(self, write: Write) -> Reading[None]:
        """A tag within a value is text only if it cannot be what is left of another argument."""
        tags, cursor = self._tags, self._cursor
        while True:
            found = (yield from cursor.through(f"{self._padding}{self._closing}|{escape(tags.start)}", write))[0]
            if found != tags.start and (yield from cursor.peek(rf"\s*{escape(tags.start)}|{self._form.tail}")):
                return
            if not tags.padding or found != tags.closing:
                raise NotACallError
            write(found)

    def _literal(self, text: str, place: Place) -> str | None:
        """Where a string would fit too, a scalar counts only as a template would write it. So "1.50" stays text."""
        with suppress(NotACallError, ValueError):
            literal = read_whole(text, lambda literals: literals.value(place, 2), self._form)
            value = json.loads(literal)
            spellings = (json.dumps(value), repr(value) if self._form.writes_python else "")
            if place.admits(value) and (isinstance(value, list | dict) or text in spellings):
                return literal
        return None


def read_whole(text: str, read: Callable[[Literals], Reading[None]], form: Form) -> str:
    """The JSON for a text that is one literal, and nothing more."""
    pieces: list[str] = []
    cursor = Cursor(text)
    next(read(Literals(cursor, pieces.append, form)), None)
    if text[cursor.place :].strip():
        raise NotACallError
    return "".join(pieces)


def _scalar(word: str) -> str:
    if word not in _WORDS and not re.fullmatch(_NUMBER, word):
        raise NotACallError
    return _WORDS.get(word, word)
