"""Server-sent events, as Slipway writes them: one line of JSON each."""

MEDIA_TYPE = "text/event-stream"


def as_event(data: str, name: str | None = None) -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"
