"""Splits a file of JSON Lines, JSON, YAML or CSV into records, each with the line on which it begins."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

import yaml

from slipway.core.errors import SlipwayError
from slipway.core.text import quote
from slipway.evaluation.suites.cases import MAX_SUITE_BYTES, bad_suite, too_large
from slipway.submission.intake.parse import TextLoader, decode, without_repeats

QUESTION_KEYS = ("messages", "input", "prompt", "question")
ANSWER_KEYS = ("expected", "completion", "answer", "output")
PROMPTFOO_COLUMN = "__expected"
_TITLE_ROWS = 20
_GAP = re.compile(r"[\s\ufeff]*")
_TESTS = re.compile(r'"tests"\s*:\s*(?=\[)')
# A Decimal keeps its spelling, so the expected answer 1.10 does not become 1.1.
_JSON = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=without_repeats)


class Record(NamedTuple):
    line: int
    value: Any
    config: Mapping[str, Any] = {}
    """What stood beside the `tests` that it is one of."""
    is_row: bool = False


def read_records(data: bytes, filename: str) -> Iterator[Record]:
    """The name's ending says which format it has. Any other than YAML's or CSV's means JSON."""
    if len(data) > MAX_SUITE_BYTES:
        raise too_large()
    if data.startswith(b"PK\x03\x04"):
        raise bad_suite("The file is a workbook or a zip archive.", "Save it as CSV in UTF-8.")
    readers = {"yaml": _from_yaml, "yml": _from_yaml, "csv": _from_csv, "tsv": _from_csv}
    return readers.get(filename.rpartition(".")[2].lower(), _from_json)(decode(data))


def _has_tests(value: object) -> bool:
    return isinstance(value, dict) and "tests" in value


def _tests_of(config: dict[str, Any]) -> list[Any]:
    if not isinstance(config["tests"], list):
        raise bad_suite("`tests` is not a list, and other files are not followed.", "Put the tests into this file.")
    return config["tests"]


def _from_json(text: str) -> Iterator[Record]:
    line, counted, place = 1, 0, _skip(text, 0)
    while place < len(text):
        value, end = _decode_json(text, place)
        config, items = {}, [(place, value)]
        if isinstance(value, list):
            items = list(zip(_starts(text, place), value, strict=True))
        elif _has_tests(value):
            config, tests, found = value, _tests_of(value), _TESTS.search(text, place, end)
            starts = list(_starts(text, found.end())) if found else []
            items = list(zip(starts if len(starts) == len(tests) else [place] * len(tests), tests, strict=True))
        for start, item in items:
            line, counted = line + text.count("\n", counted, start), start
            yield Record(line, item, config)
        place = _skip(text, end)


def _skip(text: str, place: int) -> int:
    return gap.end() if (gap := _GAP.match(text, place)) else place


def _starts(text: str, opening: int) -> Iterator[int]:
    """Where each item of a valid JSON list begins."""
    place = _skip(text, opening + 1)
    while text[place] != "]":
        yield place
        place = _skip(text, _JSON.raw_decode(text, place)[1])
        place = _skip(text, place + (text[place] == ","))


def _decode_json(text: str, place: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, place)
    except json.JSONDecodeError as error:
        remedy = "Correct it. A YAML file's name must end in .yaml, and a spreadsheet's in .csv."
        raise bad_suite(f"The file is not JSON at line {error.lineno}: {error.msg}.", remedy) from None
    except (SlipwayError, ValueError, RecursionError, ArithmeticError) as error:
        cause = error.message if isinstance(error, SlipwayError) else "It is nested too deeply, or a number is endless."
        raise bad_suite(
            f"The file is not JSON that can be read, from line {text.count(chr(10), 0, place) + 1}. {cause}"
        ) from None


class _Loader(TextLoader):
    """Scalars have the types that they would have in JSON. So `no` and `007` are text."""

    max_values = 1_000_000
    too_big = f"A YAML file may have {max_values:,} values. Use JSON Lines."
    yaml_implicit_resolvers = {first: [*each] for first, each in TextLoader.yaml_implicit_resolvers.items()}  # noqa: RUF012


for _tag, _pattern, _firsts in (
    ("bool", "true|false", "tf"),
    ("int", "0|-?[1-9][0-9]{0,30}", "-0123456789"),
    ("float", r"-?(0|[1-9][0-9]*)\.[0-9]+", "-0123456789"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), list(_firsts))
_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: Decimal(node.value))


def _from_yaml(text: str) -> Iterator[Record]:
    loader = _Loader(text)
    try:
        while loader.check_node():
            node: Any = loader.get_node()
            value, config = loader.construct_document(node), {}
            if _has_tests(value):
                config, value = value, _tests_of(value)
                node = next(inner for key, inner in reversed(node.value) if key.value == "tests")
            items = zip(node.value, value, strict=True) if isinstance(value, list) else [(node, value)]
            yield from (Record(each.start_mark.line + 1, item, config) for each, item in items if item is not None)
    except (yaml.YAMLError, ValueError, RecursionError, ArithmeticError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        remedy = "Correct it. Indent with spaces, and put text that holds a colon or braces in double quotes."
        raise bad_suite(f"The file is not valid YAML{where}.", remedy) from None


def _from_csv(text: str) -> Iterator[Record]:
    delimiter, header_line, names = _find_header(text)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise bad_suite(f"Line {header_line} has the column {quote(twice[0])} twice.", "Keep one.")
    for line, cells in _rows(text, delimiter, strict=True):
        if line <= header_line or not any(cells) or list(map(_column, cells)) == names:
            continue
        if any(cell for place, cell in enumerate(cells) if not (place < len(names) and (names[place] or place == 0))):
            remedy = f"Name that column, or put text that holds {delimiter!r} in double quotes."
            raise bad_suite(f"Line {line} has a cell under no column's name.", remedy)
        yield Record(line, {name: cell for name, cell in zip(names, cells, strict=False) if name}, is_row=True)


def _column(cell: str) -> str:
    """Other columns may be promptfoo's variables, whose case matters."""
    known = (*QUESTION_KEYS, *ANSWER_KEYS, "system", "description", "__description")
    return name if (name := cell.lower()) in known or name.startswith(PROMPTFOO_COLUMN) else cell


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The first row that names a question or an answer, by the delimiter that gives it the most columns."""
    found = []
    for delimiter in ",;\t|":
        for line, cells in islice(_rows(text, delimiter, strict=False), _TITLE_ROWS):
            names = list(map(_column, cells))
            if known := sum(
                name in (*QUESTION_KEYS, *ANSWER_KEYS) or name.startswith(PROMPTFOO_COLUMN) for name in names
            ):
                found.append((min(known, 2), -line, len(names), delimiter, names))
    if not found:
        raise bad_suite("No row names the columns.", "Begin with a row that has `input` and `expected`.")
    _, negated_line, _, delimiter, names = max(found)
    return delimiter, -negated_line, names


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            remedy = 'Close each quoted cell, and write a quote inside one as "". For very long cells, use JSON Lines.'
            raise bad_suite(f"The row at line {line} is not valid CSV: {error}.", remedy) from None
