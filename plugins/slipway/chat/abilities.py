"""What a served model can do besides plain chat."""

from slipway.core.frozen import Frozen


class Abilities(Frozen):
    auto_tools: bool
    """It decides by itself whether to call a tool: its template shows tools, and Slipway can read its calls."""
    tool_format: str | None = None
    """The form in which it writes those calls."""
    forced_tools: bool
    """`tool_choice` may be `required`, or a name."""
    typed_output: bool
    continuation: bool
    """It can continue a last assistant message."""
    logprobs: bool = True

    @property
    def claimed(self) -> list[str]:
        return [name for name, value in self if value is True]
