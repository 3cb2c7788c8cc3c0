"""Server-sent events, as Slipway writes them: one line of JSON each."""

MEDIA_TYPE = "text/event-stream"


def as_event(data: str) -> str:
    return f"data: {data}\n\n"
