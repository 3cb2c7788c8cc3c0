"""The process in which a caller's schema is compiled first, and in which replies are checked against it.

llguidance's own limits miss some schemas: a `maxItems` of a billion fills the memory, and a long chain of `$ref`
overflows the stack. Either would end the predictor, or vLLM. A pattern can take for ever to check.
"""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from slipway.bounded_process import answer_requests
from slipway_predictor.calls.places import Place, values_of

MAX_CPU_S = 1
MAX_MEMORY_BYTES = 256 << 20
# With free white space, a weak model writes it until its tokens run out.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_STACK_BYTES = 1 << 20  # Less than the threads that compile it afterwards have.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NOT_SCHEMAS = ("const", "enum", "default", "examples")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


class Judge:
    def __init__(self) -> None:
        self._tokenizer = LLTokenizer("byte")

    def fault(self, grammar: str) -> str:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # This finds a schema that only refers to itself.
        return matcher.get_error()

    def fit(self, schemas: list[Any]) -> tuple[list[Any], str]:
        """For each, None if llguidance holds all of it, and otherwise a schema of what it can hold. And any fault."""
        loosened = [self._loosened(schema, schema) if self._fault_of(schema) else None for schema in schemas]
        faults = (self._fault_of(schema, lenient=True) for schema in loosened if schema)
        return loosened, next(filter(None, faults), "")

    def breach(self, asked: list[Any]) -> str:
        """How a JSON text breaks a schema. Numbers are read exactly, so that 0.3 is a multiple of 0.1."""
        try:
            schema, value = (json.loads(text, parse_float=_exact) for text in asked)
            kind = validators.extend(validators.validator_for(schema, Draft202012Validator), {"pattern": _pattern})
            # With a registry of its own, it fetches no reference.
            validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)
            error = best_match(validator.iter_errors(value))
        except Exception as failure:
            return f"it could not be checked: {failure}"
        return f"{error.json_path}: {error.message}" if error else ""

    def _fault_of(self, schema: dict[str, Any], **options: bool) -> str:
        return self.fault(f"start: %json {json.dumps(schema | {'x-guidance': JSON_OPTIONS | options})}")

    def _loosened(self, given: Any, root: Any) -> Any:
        """llguidance leaves out the keywords and formats that it lacks. This sees to the rest."""
        if isinstance(given, list):
            return [self._loosened(each, root) for each in given]
        if not isinstance(given, dict):
            return given
        schema = dict(given)
        for key, value in given.items():
            if key in _BY_NAME and isinstance(value, dict):
                schema[key] = {name: self._loosened(each, root) for name, each in value.items()}
            elif key not in _NOT_SCHEMAS:
                schema[key] = self._loosened(value, root)
        if isinstance(pattern := schema.get("pattern"), str) and _is_pattern(pattern):
            if self._fault_of({"type": "string", "pattern": pattern}):  # It looks ahead, say.
                del schema["pattern"]
        elif version := regex.fullmatch(r"uuid([1-8])", str(schema.get("format"))):  # pydantic's
            schema["pattern"] = _UUID % version[1]
        return schema | _listed_keys(schema, root)


def _listed_keys(schema: dict[str, Any], root: Any) -> dict[str, Any]:
    """A dict whose keys are an enum is an object with those properties."""
    options = Place(root, [schema.get("propertyNames")]).options
    if "properties" in schema or "patternProperties" in schema or not all(map(values_of, options)):
        return {}
    keys = (str(key) for option in options for key in values_of(option))
    return {"properties": dict.fromkeys(keys, schema.get("additionalProperties", True)), "additionalProperties": False}


def _is_pattern(text: str) -> bool:
    try:
        regex.compile(text)
    except regex.error:
        return False
    return True


def _pattern(_validator: object, pattern: str, value: object, _schema: object) -> Iterator[Any]:
    """Python's own module lacks classes that zod uses, such as `\\p{L}`."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _exact(text: str) -> Decimal | int:
    number = Decimal(text)
    return int(number) if number.adjusted() < 100 and number == number.to_integral_value() else number


def main() -> None:
    judge = Judge()
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        answer_requests(
            lambda asked: thread.submit(getattr(judge, asked[0]), asked[1]).result(),
            cpu_s=MAX_CPU_S,
            memory_bytes=MAX_MEMORY_BYTES,
        )


if __name__ == "__main__":
    main()
