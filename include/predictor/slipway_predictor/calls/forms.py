"""How each family writes a call of a tool: patterns to read it by, and the spelling that a grammar holds it to."""

from enum import Enum, auto
from typing import NamedTuple

from regex import escape

_NAME = r"(?P<name>[\w.:-]+)"


class Notation(Enum):
    """How a call's arguments are written."""

    JSON = auto()
    NAMED_JSON = auto()
    """One object has the name and the arguments. There may be a list of such objects."""
    TAGGED = auto()
    GEMMA = auto()
    """Like JSON, but keys are bare, and strings stand unescaped between two `GEMMA_QUOTE`."""
    PYTHON = auto()


GEMMA_QUOTE = '<|"|>'


class Tags(NamedTuple):
    """Around one argument. A string stands between them as it is, and any other value as a literal."""

    start: str
    """What the opening begins with."""
    opening: str
    """With `{key}`, and with `{is_string}` if the model says that."""
    pattern: str
    """For the opening, with groups of those names."""
    closing: str
    padding: str = ""
    """On each side of the value."""


class Spelling(NamedTuple):
    """Exactly: `first`, then calls with `separator` between them, then `last`."""

    heads: tuple[str, ...]
    """A call is one of these, with its `{name}`, then its arguments, then `tail`."""
    tail: str
    separator: str = ""
    first: str = ""
    last: str = ""

    @property
    def example(self) -> str:
        """Of a form whose arguments are JSON."""
        head = self.heads[0].replace("{name}", "tool_name")
        return f'{self.first}{head}{{"argument": "value"}}{self.tail}{self.last}'


class Form(NamedTuple):
    name: str
    notation: Notation
    head: str
    """A pattern for all that comes before a call's arguments."""
    tail: str
    """A pattern for what comes after them."""
    spelling: Spelling
    openings: tuple[str, ...] = ()
    """One of these begins the calls."""
    first_openings: tuple[str, ...] = ()
    """These may also be ordinary text, so they count only as the start of a reply."""
    marks: tuple[str, ...] = ()
    """Text after a call that holds one of these is the rest of a broken call."""
    tags: Tags | None = None
    closings: tuple[str, ...] = ()
    """What the model writes to wait for results."""
    has_channels: bool = False
    """As in gpt-oss, reasoning, text and calls are separate messages."""
    is_described_by_us: bool = False
    """Its templates write calls, and leave it to the system message to list the tools."""
    writes_python: bool = False
    """Its template writes None and True."""
    escapes_strings: bool = True
    """Some templates put an argument between quotes as it is, so that a backslash may mean either thing."""

    @property
    def is_json(self) -> bool:
        """Then no value can be mistaken for the end of the call."""
        return self.notation in (Notation.JSON, Notation.NAMED_JSON)


def _deepseek(name: str, head: str, tail: str, separator: str) -> Form:
    first, begin, end, last = (
        f"<\uff5ctool\u2581{word}\uff5c>".replace(" ", "\u2581")
        for word in ("calls begin", "call begin", "call end", "calls end")
    )
    head = head.replace("{sep}", "<\uff5ctool\u2581sep\uff5c>")
    before, after = head.split("{name}")
    return Form(
        name,
        Notation.JSON,
        rf"(?:{first}\s*)?{begin}{escape(before)}{_NAME}{escape(after)}",
        rf"\s*{escape(tail.strip())}\s*{end}",
        Spelling((begin + head,), tail + end, separator, first, last),
        openings=(first, begin),
        marks=(end,),
        is_described_by_us=True,
    )


def _dsml(block: str, space: str = "") -> Form:
    """DeepSeek's since 3.2. Its versions differ in the name of the outer tag, and in a space."""
    start, end = f"<\uff5cDSML\uff5c{space}", f"</\uff5cDSML\uff5c{space}"
    return Form(
        "deepseek_dsml",
        Notation.TAGGED,
        rf'(?:{start}{block}>\s*)?{start}invoke name="{_NAME}">',
        rf"\s*{end}invoke>",
        Spelling(
            (f'{start}invoke name="{{name}}">',), f"\n{end}invoke>", "\n", f"{start}{block}>\n", f"\n{end}{block}>"
        ),
        openings=(f"{start}{block}>",),
        marks=(start, end),
        tags=Tags(
            f"{start}parameter",
            f'\n{start}parameter name="{{key}}" string="{{is_string}}">',
            rf'{start}parameter name="(?P<key>[^"]*)" string="(?P<is_string>true|false)">',
            f"{end}parameter>",
        ),
    )


def _glm(space: str) -> Form:
    """Its versions differ in the line ends between tags."""
    return Form(
        "glm",
        Notation.TAGGED,
        rf"<tool_call>\s*{_NAME}",
        r"\s*</tool_call>",
        Spelling(("<tool_call>{name}",), f"{space}</tool_call>", space),
        openings=("<tool_call>",),
        marks=("</tool_call>", "<arg_", "</arg_"),
        tags=Tags(
            "<arg_key>",
            f"{space}<arg_key>{{key}}</arg_key>{space}<arg_value>",
            r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>",
            "</arg_value>",
        ),
        closings=("<|observation|>",),
    )


NEW_MESSAGE = "<|end|><|start|>assistant"
"""Between two of gpt-oss's messages."""
_RECIPIENTS = ("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions.")

PLAIN = Form(
    "json",
    Notation.NAMED_JSON,
    "",
    "",
    Spelling(('{"name": "{name}", "arguments": ',), "}", "\n"),
    first_openings=('{"name"',),
)
"""For a model that is made to call a tool, and whose own form is not JSON."""

FORMS = (
    Form(
        "hermes",
        Notation.NAMED_JSON,
        "<tool_call>",
        r"\s*(?:</tool_call>|\Z|(?=<tool_call>))",
        Spelling(('<tool_call>\n{"name": "{name}", "arguments": ',), "}\n</tool_call>", "\n"),
        openings=("<tool_call>",),
        marks=("</tool_call>",),
    ),
    Form(
        "qwen_xml",
        Notation.TAGGED,
        rf"(?:<tool_call>\s*)?<function={_NAME}>",
        r"\s*</function>\s*(?:</tool_call>|\Z)",
        Spelling(("<tool_call>\n<function={name}>",), "\n</function>\n</tool_call>", "\n"),
        openings=("<tool_call>", "<function="),  # Qwen3-Coder often leaves the first out after a sentence.
        marks=("</tool_call>", "</function>", "<parameter=", "</parameter>"),
        tags=Tags("<parameter=", "\n<parameter={key}>", r"<parameter=(?P<key>[^>\n]*)>", "</parameter>", "\n"),
    ),
    _glm(""),
    _glm("\n"),
    Form(
        "mistral",
        Notation.JSON,
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "",
        Spelling(("[TOOL_CALLS]{name}[ARGS]",), ""),
        openings=("[TOOL_CALLS]",),
        marks=("[ARGS]",),
    ),
    Form(
        "mistral_list",
        Notation.NAMED_JSON,
        r"\[TOOL_CALLS\]",
        "",
        Spelling(('{"name": "{name}", "arguments": ',), "}", ", ", "[TOOL_CALLS][", "]"),
        openings=("[TOOL_CALLS]",),
    ),
    Form(
        "gemma",
        Notation.GEMMA,
        rf"<\|tool_call>call:{_NAME}",
        r"\s*<tool_call\|>",
        Spelling(("<|tool_call>call:{name}",), "<tool_call|>"),
        openings=("<|tool_call>",),
        marks=("<tool_call|>", GEMMA_QUOTE),
        closings=("<|tool_response>",),
    ),
    Form(
        "pythonic",
        Notation.PYTHON,
        rf"(?:<\|tool_call_start\|>\s*\[|,)\s*{_NAME}",
        r"\s*(?:\]\s*<\|tool_call_end\|>|(?=,))",
        Spelling(("{name}",), "", ", ", "<|tool_call_start|>[", "]<|tool_call_end|>"),
        openings=("<|tool_call_start|>",),
        marks=("<|tool_call_end|>",),
    ),
    Form(
        "llama3",
        Notation.NAMED_JSON,
        r"(?:<\|python_tag\|>|[;,]\s*)?(?=\{)",
        "",
        Spelling(('{"name": "{name}", "parameters": ',), "}", "; "),
        first_openings=('{"name"', '{"type": "function"', "<|python_tag|>"),
        closings=("<|eom_id|>",),
    ),
    Form(
        "harmony",
        Notation.JSON,
        rf"(?:{escape(NEW_MESSAGE)})?\s*(?:<\|channel\|>\w+ )?to=functions\.{_NAME}"
        r"(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?(?:json|code)?<\|message\|>",
        "",
        # The model writes the first, and its template the second.
        Spelling(
            (
                "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
                " to=functions.{name}<|channel|>commentary json<|message|>",
            ),
            "",
        ),
        openings=tuple(NEW_MESSAGE + recipient for recipient in _RECIPIENTS),
        first_openings=tuple(recipient.lstrip() for recipient in _RECIPIENTS),
        marks=("<|message|>",),
        closings=("<|call|>",),
        has_channels=True,
    ),
    _deepseek("deepseek_v3", "function{sep}{name}\n```json\n", "\n```", "\n"),
    _deepseek("deepseek_v31", "{name}{sep}", "", ""),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    _dsml("calls", " "),
)
