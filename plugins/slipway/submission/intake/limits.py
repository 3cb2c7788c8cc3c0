"""The first check of untrusted input: is it within the size limits, and free of credentials?"""

import re

from slipway.core.findings import Finding
from slipway.core.secrets import CREDENTIAL

MAX_BYTES = 256 * 1024
MAX_DEPTH = 8
MAX_ITEMS = 256
MAX_VALUES = 1024
INTEGERS = range(-(2**63), 2**64)
"""Those that Airflow can send to a task."""
OLD_RECORD_KEYS = {"status", "timestamp", "platform", "safety_score", "logs"}
"""What the old API added to a submission. They are ignored."""
_MAX_IGNORED_VALUES = 32 * MAX_VALUES  # Its logs are long.

_SECRET_KEY = re.compile(r"(^|[_-])(token|password|secret|api_?key|authorization)$", re.IGNORECASE)
_NAME_OF_A_SECRET = re.compile(r"[a-z0-9.-]{1,63}")  # In Kubernetes.
_SURROGATE = re.compile("[\ud800-\udfff]")

TOO_BIG = (
    f"A submission may have at most {MAX_BYTES // 1024} KiB and {MAX_VALUES} values. Check that this is the right file."
)
TOO_DEEP = f"The submission is nested more than {MAX_DEPTH} levels deep. Check that this is the right file."
_REVOKE = (
    "The submission holds a credential. Revoke it now, since Airflow keeps a run's conf, and submit without it: "
    "for private repos, set your token once with `slipway hub-token set`."
)


def check_limits(value: object) -> Finding | None:
    """The first limit that `value` breaks, if any. The finding quotes no input, which might hold a secret."""
    # Each with its depth, and whether it is a part of an old record that is ignored.
    pending: list[tuple[object, int, bool]] = [(value, 0, False)]
    characters = values = ignored_values = 0
    while pending:
        item, depth, ignored = pending.pop()
        values, ignored_values = values + (not ignored), ignored_values + ignored
        characters += len(item) if isinstance(item, str) else 0
        if characters > MAX_BYTES or values > MAX_VALUES or ignored_values > _MAX_IGNORED_VALUES:
            return Finding.invalid(None, TOO_BIG)
        if problem := _problem_with(item, depth, _MAX_IGNORED_VALUES if ignored else MAX_ITEMS):
            return Finding.invalid(None, problem)
        if isinstance(item, dict):
            pending.extend((key, depth + 1, ignored) for key in item)
            pending.extend((child, depth + 1, ignored or key in OLD_RECORD_KEYS) for key, child in item.items())
        elif isinstance(item, list | tuple):
            pending.extend((child, depth + 1, ignored) for child in item)
    return None


def check_deliverable(conf: object) -> Finding | None:
    """Airflow accepts some confs that it cannot hand to a task, so that not even `admit` gets to refuse them."""
    pending: list[tuple[object, int]] = [(conf, 0)]
    while pending:
        item, depth = pending.pop()
        if depth > MAX_DEPTH:
            return Finding.invalid(None, TOO_DEEP)
        if isinstance(item, int) and item not in INTEGERS:
            return Finding.invalid(None, "The conf holds an integer of more than 64 bits. Use a smaller one.")
        if isinstance(item, dict | list):
            pending.extend((child, depth + 1) for child in (item.values() if isinstance(item, dict) else item))
    return None


def _holds_a_secret(key: str, given: object) -> bool:
    names_one = key.endswith("token_secret") and isinstance(given, str) and _NAME_OF_A_SECRET.fullmatch(given)
    return bool(given and _SECRET_KEY.search(key) and not names_one)


def _problem_with(item: object, depth: int, max_items: int) -> str | None:
    if depth > MAX_DEPTH:
        return TOO_DEEP
    if isinstance(item, dict | list | tuple) and len(item) > max_items:
        return f"The submission holds a list or object of more than {max_items} items. Shorten it."
    if isinstance(item, dict) and any(_holds_a_secret(str(key), given) for key, given in item.items()):
        return _REVOKE
    if isinstance(item, str) and CREDENTIAL.search(item):
        return _REVOKE
    if isinstance(item, str) and "\0" in item:
        return "The submission holds a NUL character, which Airflow cannot store. Remove it."
    if isinstance(item, str) and _SURROGATE.search(item):
        return "The submission holds half of a UTF-16 surrogate pair, which is not text. Retype that character."
    return None
