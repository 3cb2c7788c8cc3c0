"""Finds the marks that a model's own template puts around a reply. The model writes them too."""

import re
from typing import NamedTuple

from slipway_modeling.tokens import Tokens, any_of

MAX_CLOSINGS = 8
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_SHORTEST_PLAIN_CLOSING = 3  # A full stop or a quotation mark would end replies early.


class ReplyMarks(NamedTuple):
    opening: str = ""
    """Left out where a reply begins with it, such as `<response>`."""
    closings: tuple[str, ...] = ()
    """Each ends a reply. Configs do not always list them as an EOS, and they may be several tokens long."""


def find_reply_marks(before: str, after: str, tokens: Tokens) -> ReplyMarks:
    """`before` and `after` are what the template writes around a reply."""
    mark = re.compile(rf"{any_of(tokens.control).pattern}|{_TAG}")
    last = next(reversed(mark.findall(before)), "")
    opening = last if before.rstrip().endswith(last) else ""

    closings = []
    for found in mark.finditer(after):
        if tokens.special.get(found[0]) in tokens.end_ids:
            break  # It ends a reply as a token. Spelt out, as in HTML's </s>, it is text.
        closings += [after[: found.end()], found[0]]
        if found[0] in tokens.special:
            break  # The rest begins the next turn.
    if not mark.search(after) and len(plain := after.strip().partition("\n")[0]) >= _SHORTEST_PLAIN_CLOSING:
        closings = [after[: after.index(plain)] + plain, plain]
    return ReplyMarks(opening, tuple(dict.fromkeys(closings))[:MAX_CLOSINGS])
