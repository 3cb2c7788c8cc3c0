"""Tries a user's regular expression or JSON Schema, in a process that is ended if it takes too long."""

import re
from typing import Any

from jsonschema import Draft7Validator, validators
from referencing import Registry

from slipway.bounded_process import answer_requests

CPU_S = 2


def _matches(grader: str, pattern: Any, value: Any) -> bool:
    if grader == "regex":
        return bool(re.search(pattern, value, re.ASCII))  # As in JavaScript, and so in promptfoo, \w is ASCII.
    validator = validators.validator_for(pattern, Draft7Validator)
    validator.check_schema(pattern)
    return bool(validator(pattern, registry=Registry()).is_valid(value))  # With a registry, no $ref is fetched.


def _answer(request: list[Any]) -> bool | str:
    try:
        return _matches(*request)
    except Exception as error:  # Each kind of pattern fails in its own way.
        return (str(error) or type(error).__name__).splitlines()[0]


if __name__ == "__main__":
    answer_requests(_answer, cpu_s=CPU_S, memory_bytes=512 << 20)
