"""Server-sent events, as Slipway and vLLM write them: one line of JSON each."""

from collections.abc import Iterable, Iterator

MEDIA_TYPE = "text/event-stream"


def as_event(data: str) -> str:
    return f"data: {data}\n\n"


def event_data(chunks: Iterable[bytes]) -> Iterator[str]:
    """httpx's `iter_lines` would also split at U+2028 and the like, which JSON leaves as they are."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.removeprefix(b"data:").strip().decode() for line in lines if line.startswith(b"data:"))
