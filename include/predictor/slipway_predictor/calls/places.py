"""What a tool's schema allows at one place of its arguments, through references and unions.

It runs on the event loop, on a stranger's schema. So it evaluates no pattern, and its work is bounded.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
_MAX_OPTIONS, _MAX_STEPS, _MAX_REFERENCES = 256, 1024, 32
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ANY_KIND = frozenset({*_KINDS.values(), "object"})


class Place:
    def __init__(self, root: Schema, schemas: Sequence[object] | None = None) -> None:
        """A value here fits one of the `schemas`. Without them, this is the root."""
        self.root, self._schemas = root, [root] if schemas is None else schemas
        self._children: dict[str | int, Place] = {}
        self._steps = 0

    @cached_property
    def options(self) -> list[Schema]:
        """Schemas without unions or references at their top. What is too large to work out allows anything."""
        found = (option for schema in self._schemas for option in self._flattened(schema, 0))
        options = list(islice(found, _MAX_OPTIONS + 1))
        return options if len(options) <= _MAX_OPTIONS else [{}]

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(kind for option in self.options for kind in kinds_of(option))

    @cached_property
    def _keys(self) -> frozenset[str]:
        return frozenset(key for option in self.options for key in properties_of(option))

    def lists(self, key: str) -> bool:
        return key in self._keys

    def expects(self, key: str) -> bool:
        """It is listed, or the schema asks for keys that it does not list."""
        return self.lists(key) or any(
            option.get("additionalProperties", "properties" not in option)
            or option.get("patternProperties")
            or key in as_list(option.get("required"))
            for option in self.options
        )

    def at(self, key: str | int) -> "Place":
        """The place of an object's key, or of a list's index."""
        if key not in self._children:
            kind, is_listed = "object" if isinstance(key, str) else "array", key in self._keys
            # Where one option of a union lists the key, another's silence does not make it anything.
            options = (each for each in self.options if not is_listed or key in properties_of(each))
            self._children[key] = Place(self.root, [_child(each, key) for each in options if kind in kinds_of(each)])
        return self._children[key]

    def given(self, key: str, value: str) -> "Place":
        """Without the options of a union that this tag rules out."""
        if len(self.options) == 1:
            return self
        kept = [each for each in self.options if Place(self.root, [_child(each, key)]).admits(value)]
        return Place(self.root, kept) if 0 < len(kept) < len(self.options) else self

    def admits(self, value: object, depth: int = 2) -> bool:
        """By types and enums alone, which is enough to choose between two readings of a text."""
        kind = _kind(value)
        if not any(kind in kinds_of(each) and value in (values_of(each) or [value]) for each in self.options):
            return False
        inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return not depth or all(self.at(key).admits(each, depth - 1) for key, each in islice(inner, 8))

    def _flattened(self, schema: object, references: int) -> Iterator[Schema]:
        self._steps += 1
        if schema is False:
            return
        if not isinstance(schema, Mapping) or self._steps > _MAX_STEPS or references > _MAX_REFERENCES:
            yield {}
            return
        keyword = next((each for each in ("$ref", "allOf", "anyOf", "oneOf") if each in schema), None)
        if keyword is None:
            yield schema
            return
        rest, parts = {key: value for key, value in schema.items() if key != keyword}, as_list(schema[keyword])
        if keyword == "$ref":
            parts = [self._referenced(str(schema[keyword]))]
        elif keyword == "allOf" and len(parts) > 1:
            rest, parts = rest | {"allOf": parts[1:]}, parts[:1]
        for part in parts:
            for option in self._flattened(part, references + 1):
                yield from (_both(option, other) for other in self._flattened(rest, references + 1))

    def _referenced(self, reference: str) -> object:
        found: Any = self.root if reference == "#" or reference.startswith("#/") else None
        for step in unquote(reference).split("/")[1:]:
            found = {str(index): each for index, each in enumerate(found)} if isinstance(found, list) else found
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
        return found


def as_list(given: object) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def properties_of(option: Schema) -> Schema:
    return found if isinstance(found := option.get("properties"), Mapping) else {}


def values_of(option: Schema) -> list[Any]:
    """Empty unless it lists all that it allows."""
    return [option["const"]] if "const" in option else as_list(option.get("enum"))


def kinds_of(option: Schema) -> frozenset[str]:
    named = set(map(_kind, values_of(option))) or set(map(str, as_list(option.get("type"))))
    if not named:
        named = {"object"} if "properties" in option else {"array"} if "items" in option else set(_ANY_KIND)
    extra = {"integer": "number" in named, "null": option.get("nullable") is True}
    return frozenset(named | {kind for kind, is_allowed in extra.items() if is_allowed})


def _kind(value: object) -> str:
    return _KINDS.get(type(value), "object")


def _child(option: Schema, key: str | int) -> object:
    if isinstance(key, str):
        others = True if option.get("patternProperties") else option.get("additionalProperties", True)
        return properties_of(option).get(key, others)
    items = option.get("items", True)
    first = items if isinstance(items, list) else as_list(option.get("prefixItems"))
    return first[key] if key < len(first) else items


def _both(one: Schema, other: Schema) -> Schema:
    """Where they disagree, the first counts. So the result allows all that they allow together, and perhaps more."""
    both = {**other, **one}
    if "properties" in one and "properties" in other:
        both["properties"] = {**properties_of(other), **properties_of(one)}
    if "required" in one and "required" in other:
        both["required"] = as_list(other["required"]) + as_list(one["required"])
    return both
