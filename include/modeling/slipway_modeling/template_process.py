"""The process in which a repo's chat template runs.

Jinja's sandbox keeps a template from the rest of Python, but not from running for ever or filling the memory.
"""

import sys
from typing import Any

from slipway.bounded_process import answer_requests

MAX_CPU_S = 5
MAX_CHARS = 4_000_000
_MAX_MEMORY_BYTES = 512 << 20


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts in a second.
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(request: Any) -> dict[str, str]:
        try:
            [text], _ = render_jinja_template(**request)
        except MemoryError:
            return {"over": f"needed more than {_MAX_MEMORY_BYTES >> 20} MiB"}
        except Exception as error:
            return {"refused": f"{type(error).__name__}: {error}"[:300]}
        return {"text": text} if len(text) <= MAX_CHARS else {"over": f"wrote more than {MAX_CHARS:,} characters"}

    answer_requests(render, cpu_s=MAX_CPU_S, memory_bytes=_MAX_MEMORY_BYTES)


if __name__ == "__main__":
    main()
