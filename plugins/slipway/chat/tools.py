"""Tools that a model may call, and its calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Tool = Mapping[str, Any]
"""A function's `name`, `description` and `parameters`, as the caller gave them."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON."""

    def as_text(self) -> str:
        """For a model whose template has no tools. `describe` asks for this form."""
        return f'{{"name": {json.dumps(self.name)}, "arguments": {self.arguments}}}'


def describe(tools: Sequence[Tool]) -> str:
    """A system message for a model whose template has no tools."""
    listed = (json.dumps(tool, ensure_ascii=False) for tool in tools)
    how = 'To call one, reply with {"name": <its name>, "arguments": <an object>}.'
    return "\n".join(["You have these tools:", *listed, how])
