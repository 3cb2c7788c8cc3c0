"""A suite's cases, and the form in which they are stored."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen

SUITE_FORMAT = 1
CASES_NAME = "cases.jsonl"
MAX_CASES = 50_000
MAX_SUITE_BYTES = 64 << 20
GraderName = Literal["equals", "contains", "icontains", "regex", "is-json", "llm-rubric", "tool-calls", "expected"]


class Assertion(Frozen):
    type: GraderName
    value: Any = None
    negated: bool = False

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else to_json(self.value).decode()
        return f"{'not-' * self.negated}{self.type}" + ("" if self.value is None else f": {value}")


class Case(Frozen):
    request: dict[str, Any]
    """OpenAI's `messages`, and perhaps `tools` and the like."""
    assertions: tuple[Assertion, ...]
    """A reply must pass all."""
    description: str = ""

    @property
    def question(self) -> str:
        return "\n".join(filter(None, [self.description, self.request["messages"][-1].get("content")]))


class SuiteFile(NamedTuple):
    """A suite as it is stored: a line with its format and judge, and then a line for each case."""

    stored: bytes
    cases: int
    judge: str | None
    warnings: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.stored).hexdigest()


def header_line(judge: str | None) -> bytes:
    return to_json({"format_version": SUITE_FORMAT, "judge": judge}) + b"\n"


def stored_cases(lines: Iterable[bytes]) -> Iterator[Case]:
    if (found := from_json(next(rest := iter(lines)))["format_version"]) > SUITE_FORMAT:
        message = f"This suite has format {found}, and this Slipway reads up to {SUITE_FORMAT}."
        raise SlipwayError(Code.INTERNAL_ERROR, message, "Upgrade Slipway.", permanent=True)
    return map(Case.model_validate_json, rest)


def with_case(suite: SuiteFile, one: SuiteFile, description: str) -> SuiteFile:
    """It takes the place of an earlier case with that description."""
    header, *lines = suite.stored.removesuffix(b"\n").split(b"\n")
    lines = [line for line in lines if not line.endswith(b'"description":%s}' % to_json(description))]
    stored = b"\n".join([header, *lines, one.stored.partition(b"\n")[2]])
    if len(lines) >= MAX_CASES or len(stored) > 2 * MAX_SUITE_BYTES:
        raise bad_suite("The suite is full.", "Add the case to another.")
    return SuiteFile(stored, len(lines) + 1, suite.judge, one.warnings)


def bad_suite(message: str, remedy: str = "Correct it and try again.") -> SlipwayError:
    return SlipwayError(Code.INVALID_SUBMISSION, message, remedy, field="evals")


def too_large() -> SlipwayError:
    return bad_suite(f"The file may have {MAX_SUITE_BYTES >> 20} MiB.", "Use fewer cases, or shorter ones.")
