"""The grammar of calls that fit their tools, in a model's own form.

llguidance holds JSON to a schema. For the other notations this holds the keys, types, enums and lengths, and leaves
the rest to the check of the finished call.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from slipway.chat.messages import Tool
from slipway_predictor.calls.forms import GEMMA_QUOTE, NEW_MESSAGE, Form, Notation, Tags
from slipway_predictor.calls.places import Place, Schema, as_list, kinds_of, properties_of, values_of
from slipway_predictor.grammars.lark import SPACE, TEXT, Lark

MAX_CALLS = 16
_KEY = r"/[\w.$-]{1,64}/"
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MAX_COUNT = 100_000


def arguments(tool: Tool) -> dict[str, Any]:
    """The tool's schema. Unless that says otherwise, the model may make up no argument of its own."""
    schema: dict[str, Any] = {"properties": {}, **(tool.get("parameters") or {}), "type": "object"}
    lists_all = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} and all(
        name in schema["properties"] for name in schema.get("required", ())
    )
    return {"additionalProperties": False} | schema if lists_all else schema


class CallGrammar:
    def __init__(self, lark: Lark, form: Form, schemas: Mapping[str, Schema], *, only_one: bool) -> None:
        """`schemas`: by the tools' names."""
        self._lark, self._form, self._most = lark, form, 1 if only_one or form.has_channels else MAX_CALLS
        self._arguments = {name: lark.rule(_Arguments(lark, form, each).whole()) for name, each in schemas.items()}

    def forced(self, reasoning: str) -> str:
        return f"{self._analysis() if self._form.has_channels else reasoning} {self._calls()}"

    def free(self, reasoning: str) -> str:
        """Text, which may go on with calls."""
        lark, form = self._lark, self._form
        if form.has_channels:
            preamble = f"{lark.literal('<|channel|>commentary<|message|>')} {lark.text_until(NEW_MESSAGE)}"
            text = f"{lark.literal('<|channel|>final<|message|>')} {TEXT}"
            return f"{self._analysis()} (({preamble})? {self._calls()} | {text})"
        if not form.openings:
            other = lark.terminal(f"{TEXT} & ~({SPACE} {json.dumps(form.first_openings[0])} {TEXT})")
            return f"{reasoning} ({self._calls()} | {other}?)"
        return f"{reasoning} ({lark.text_until(form.openings[0])} {self._calls(form.openings[0])} | {TEXT})"

    def _analysis(self) -> str:
        return f"({self._lark.literal('<|channel|>analysis<|message|>')} {self._lark.text_until(NEW_MESSAGE)})?"

    def _calls(self, begun: str = "") -> str:
        """`begun`: the start of the spelling, which comes before this expression."""
        lark, spelling = self._lark, self._form.spelling

        def call(before: str, skipped: str = "") -> str:
            heads = [(before + head).removeprefix(skipped) for head in spelling.heads]
            named = (
                f"{lark.literal(head.replace('{name}', name))} {rule}"
                for head in heads
                for name, rule in self._arguments.items()
            )
            return lark.rule(f"{lark.any_of(named)} {lark.literal(spelling.tail)}")

        more = f"{call(spelling.separator)}{{0,{self._most - 1}}}" if self._most > 1 else ""
        return f"{call(spelling.first, begun)} {more} {lark.literal(spelling.last)}"


class _Arguments:
    def __init__(self, lark: Lark, form: Form, schema: Schema) -> None:
        self._lark, self._form, self._root = lark, form, schema
        self._gemma_rules: dict[str, str] = {}

    def whole(self) -> str:
        lark, form, options = self._lark, self._form, Place(self._root).options
        if form.is_json:
            return lark.json(self._root)
        if form.notation is Notation.GEMMA:
            return self._gemma(self._root)
        if form.tags:
            return lark.any_of(self._members(option, self._tagged, "") for option in options)
        return f'"(" {lark.any_of(self._members(option, self._keyword, ", ") for option in options)} ")"'

    def _members(self, option: Schema, member: Callable[[str | None, object], str], separator: str) -> str:
        """The listed keys in their order, and then any others that are asked for. Those have the key None."""
        lark, required, listed = self._lark, as_list(option.get("required")), properties_of(option)
        others = option.get("additionalProperties", not listed)
        keys = [key for key in dict.fromkeys([*listed, *map(str, required)]) if listed.get(key) is not False]
        if self._form.notation is Notation.GEMMA:
            keys.sort(key=str.lower)  # As its template does.
        between, first, later = lark.literal(separator), "", ""
        if others is not False:
            other = lark.rule(member(None, others))
            first, later = f"({other} ({between} {other})*)?", f"({between} {other})*"
        for key in reversed(keys):
            own, rest = lark.rule(member(key, listed.get(key, others or True))), lark.rule(later or '""')
            first = lark.rule(f"{own} {rest}" + ("" if key in required else " | " + (first or '""')))
            later = f"({between} {own}){'' if key in required else '?'} {rest}"
        return first or '""'

    def _keyword(self, key: str | None, schema: object) -> str:
        values = [
            self._json(option)
            if kinds - {"null", "boolean"}
            else self._lark.any_of(map(json.dumps, self._words(option)))
            for option, kinds in self._options(schema)
        ]
        return f'{_KEY if key is None else json.dumps(key)} "=" {self._lark.any_of(values)}'

    def _tagged(self, key: str | None, schema: object) -> str:
        lark, tags = self._lark, self._form.tags
        assert tags
        closing, values = tags.padding + tags.closing, []
        for option, kinds in self._options(schema):
            if "string" in kinds:
                text = self._string(option, closing, (tags.closing, tags.start))
                values.append(f"{self._opening(tags, key, 'true')} {text}")
            others = [lark.literal(word) for word in self._words(option)]
            if rest := kinds - {"string", "null", "boolean"}:
                others.append(self._json({**option, "type": sorted(rest)}))
            if others:
                values.append(f"{self._opening(tags, key, 'false')} {lark.any_of(others)} {lark.literal(closing)}")
        return lark.any_of(values)

    def _opening(self, tags: Tags, key: str | None, is_string: str) -> str:
        before, after = (tags.opening.replace("{is_string}", is_string) + tags.padding).split("{key}")
        literal = self._lark.literal
        return f"{literal(before)} {_KEY} {literal(after)}" if key is None else literal(before + key + after)

    def _gemma(self, schema: object) -> str:
        lark = self._lark
        if (known := json.dumps(schema)) not in self._gemma_rules:
            name = self._gemma_rules[known] = lark.new_name()
            values = [each for option, kinds in self._options(schema) for each in self._gemma_values(option, kinds)]
            lark.rule(lark.any_of(values), name=name)
        return self._gemma_rules[known]

    def _gemma_values(self, option: Schema, kinds: frozenset[str]) -> Iterator[str]:
        yield from map(json.dumps, self._words(option))
        if "string" in kinds:
            yield f"{self._lark.literal(GEMMA_QUOTE)} {self._string(option, GEMMA_QUOTE, [GEMMA_QUOTE])}"
        if numbers := kinds & {"integer", "number"}:
            kept = {key: option[key] for key in (*_BOUNDS, "enum", "const") if key in option}
            yield self._lark.json(kept | {"type": sorted(numbers)})
        if "object" in kinds:
            yield f'"{{" {self._members(option, self._gemma_member, ",")} "}}"'
        if "array" in kinds:
            yield f'"[" {self._gemma_items(option)} "]"'

    def _gemma_member(self, key: str | None, schema: object) -> str:
        return f'{_KEY if key is None else json.dumps(key)} ":" {self._gemma(schema)}'

    def _gemma_items(self, option: Schema) -> str:
        items = option.get("items", True)
        if fixed := items if isinstance(items, list) else as_list(option.get("prefixItems")):
            return ' "," '.join(map(self._gemma, fixed))
        least, most = _counts(option, "minItems", "maxItems")
        if items is False or most == 0:
            return ""
        item = self._gemma(items)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f"({item} {more}){'' if least else '?'}"

    def _options(self, schema: object) -> list[tuple[Schema, frozenset[str]]]:
        return [(option, kinds_of(option)) for option in Place(self._root, [schema]).options or [{}]]

    def _string(self, option: Schema, closing: str, never: Sequence[str]) -> str:
        """With its closing."""
        if listed := [value for value in values_of(option) if isinstance(value, str)]:
            return self._lark.any_of(self._lark.literal(value + closing) for value in listed)
        least, most = _counts(option, "minLength", "maxLength")
        return self._lark.text_before(f"/(?s:.){{{least},{'' if most is None else most}}}/", closing, never)

    def _words(self, option: Schema) -> list[str]:
        """Null, true and false, as JSON spells them and as the model's template does."""
        kinds, listed = kinds_of(option), values_of(option)
        values = [None] * ("null" in kinds) + [True, False] * ("boolean" in kinds)
        spellings = (json.dumps, repr) if self._form.writes_python else (json.dumps,)
        allowed = (value for value in values if not listed or any(value is each for each in listed))
        return [spell(value) for value in allowed for spell in spellings]

    def _json(self, option: Schema) -> str:
        """A part of the schema by itself. Its references still lead into the whole."""
        if '"$ref"' not in json.dumps(option):
            return self._lark.json(option)
        root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
        text = json.dumps({**option, "$defs": {"root": root}})
        return self._lark.json(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))


def _counts(option: Schema, least: str, most: str) -> tuple[int, int | None]:
    """zod gives the largest integer for no limit."""
    low, high = (
        each if type(each := option.get(key)) is int and 0 <= each <= _MAX_COUNT else None for key in (least, most)
    )
    return low or 0, high
