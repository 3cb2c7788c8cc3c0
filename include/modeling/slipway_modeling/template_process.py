"""The process in which a repo's chat template runs. It reads a request on each line, and answers on one.

Jinja's sandbox keeps a template from the rest of Python, but not from running for ever or filling the memory.
"""

import json
import resource
import signal
import sys

MAX_CPU_S = 5
MAX_CHARS = 4_000_000
_MAX_MEMORY_BYTES = 512 << 20


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts in a second.
    from transformers.utils.chat_template_utils import render_jinja_template

    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its input does.
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)  # Unhandled, the signal ends even a loop in C.
        try:
            [text], _ = render_jinja_template(**json.loads(line))
            answer = {"text": text} if len(text) <= MAX_CHARS else {"over": f"wrote more than {MAX_CHARS:,} characters"}
        except MemoryError:
            answer = {"over": f"needed more than {_MAX_MEMORY_BYTES >> 20} MiB"}
        except Exception as error:
            answer = {"refused": f"{type(error).__name__}: {error}"[:300]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
