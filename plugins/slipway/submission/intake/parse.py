"""Turns a file's bytes into text, and its JSON or YAML into a record."""

import ast
import json
import re
from collections.abc import Hashable, Iterable
from typing import Any
from warnings import catch_warnings

import json5
import yaml
from yaml.composer import Composer

from slipway.core.errors import Code, SlipwayError
from slipway.submission.intake.limits import MAX_BYTES, MAX_VALUES, TOO_BIG, TOO_DEEP

_MAX_COMMAS = 4 * MAX_VALUES
_PAGE_FIELD = re.compile(r"([a-z][a-z0-9_]*+)\s*+:\s*+(.*)")
_PAGE_MARK = re.compile(r"^[ \t]*+(generation_params|formatter)\s*:\s*\{'", re.MULTILINE)
_FENCED = re.compile(r"\s*```[a-z]*\n(.*\n)```\s*", re.DOTALL)
# The indentation of a line, and the gap after its key.
_YAML_SPACING = re.compile(r"^[ \xa0]*+(?:\w++:[ \xa0]*|-[ \xa0]+)?", re.MULTILINE)


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32. The same bytes mean other letters in each code page, so none is guessed."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        message = (
            f"The file is not valid Unicode: line {line} has the byte 0x{error.object[error.start]:02X}. "
            "It was probably saved in a code page such as Windows-1252."
        )
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Save it as UTF-8.") from None
    return re.sub(r"\r\r\n|\r\n?", "\n", text).strip("\ufeff\x1a")


def parse_file(data: bytes, *, max_json5_chars: int = MAX_BYTES) -> object:
    """JSON that is not plain takes seconds at the full size, so a server should set `max_json5_chars` lower.

    Several YAML documents come as a list.
    """
    if len(data) > MAX_BYTES:
        raise _unreadable(TOO_BIG, "")
    text = decode(data)
    if not text.strip():
        raise _unreadable("The file is empty.", "A submission needs at least a model_repo.")
    try:
        return _parse(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text, max_json5_chars)
    except yaml.YAMLError as error:
        if "nesting depth" in (getattr(error, "problem", None) or ""):
            raise _unreadable(TOO_DEEP, "") from None
        # Only the position: PyYAML's message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        if mark and mark.line > (last := text.count("\n")):  # libyaml puts the end on a line of its own.
            where = f" at the end of line {last + 1}"
        remedy = "Correct it. In YAML, indent with spaces, not tabs, and put templates in double quotes."
        raise _unreadable(f"The file is neither JSON nor valid YAML{where}.", remedy) from None
    except RecursionError:
        raise _unreadable(TOO_DEEP, "") from None
    except ValueError:
        raise _unreadable("The file holds a value that cannot be read, such as an endless number.") from None


def read_literal(text: str) -> object:
    """Read JSON, or the Python notation of the old page. Anything else stays the text that it was."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if "'" not in text:
            return text
    try:
        with catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _parse(text: str, max_json5_chars: int) -> object:
    if re.match(r'(?:\s|//.*+)*+(?:\[|\{(?:\s|//.*+)*+")', text):
        return _read_json(text, max_json5_chars)
    if re.match(r"\s*\{\s*'", text) and isinstance(literal := read_literal(text), dict):
        return literal
    # Text that was copied from a web page has no-break spaces.
    text = _YAML_SPACING.sub(lambda found: found[0].replace("\xa0", " "), text)
    if _PAGE_MARK.search(text) and (record := _read_page(text)):
        return record
    documents = [each for each in yaml.load_all(text, TextLoader) if each is not None]
    return documents[0] if len(documents) == 1 else documents


def _read_json(text: str, max_json5_chars: int) -> object:
    """Comments and trailing commas are allowed. json5 is slow, so it gets only what plain JSON refuses."""
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        found = f"The file is not plain JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    max_commas = min(_MAX_COMMAS, max_json5_chars // 16)
    if len(text) > max_json5_chars or text.count(",") > max_commas:
        limits = f"{max_json5_chars:,} characters and {max_commas:,} commas"
        raise _unreadable(f"{found}. Comments and trailing commas are read only in files of up to {limits}.")
    record, problem, position = json5.parse(text, object_pairs_hook=without_repeats)
    if problem:
        where = f" at line {text.count(chr(10), 0, position) + 1}" if position else ""
        raise _unreadable(f"The file is not valid JSON{where}: {problem.split(' ', 1)[-1]}.")
    return json.loads(json.dumps(record))  # Joins the halves of an escaped emoji, which json5 leaves apart.


def _read_page(text: str) -> dict[Any, Any] | None:
    """YAML would read this too, but would take the page's '\\n' for a backslash and an n."""
    lines = [_PAGE_FIELD.fullmatch(line) for line in map(str.strip, text.split("\n")) if line]
    # The page's title stands before the fields, and its buttons after them.
    places = [place for place, line in enumerate(lines) if line]
    pairs: list[tuple[str, object]] = []
    for line in lines[places[0] : places[-1] + 1] if places else []:
        if line is None or not line[2]:
            return None
        value = read_literal(line[2]) if line[2][0] in "{['\"" else line[2]
        if line[2].startswith("{") and not isinstance(value, dict):
            return None
        pairs.append((line[1], None if value == "None" else value))
    return without_repeats(pairs)


def without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    record: dict[Any, Any] = {}
    for key, value in pairs:
        if key in record and record[key] != value:
            name = key if re.fullmatch(r"[a-z_]{1,24}", str(key)) else "A key"
            raise _unreadable(f"{name} is given twice, with different values.", "Keep one.")
        record[key] = value
    return record


class TextLoader(Composer, yaml.CSafeLoader):
    """Leaves scalars as text, for the model to convert: YAML would make the revision 1.10 a 1.1, and `no` false."""

    max_values, too_big = MAX_VALUES, TOO_BIG
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        # libyaml parses, since Python's parser takes a second for a large file. Python composes, so that it can count.
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._nodes = 0

    def compose_document(self) -> Any:
        self._nodes = 0
        return super().compose_document()

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > self.max_values:
            raise _unreadable(self.too_big, "")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        scalars = [(k.value, v.value) for k, v in node.value if isinstance(k.value, str) and k.value != "<<"]
        without_repeats(scalars)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Nested `<<` merges can double in size at each level.
        if len(node.value) > MAX_VALUES:
            raise _unreadable(self.too_big, "")


def _unreadable(message: str, remedy: str = "Correct it and try again.") -> SlipwayError:
    return SlipwayError(Code.INVALID_SUBMISSION, message, remedy)
