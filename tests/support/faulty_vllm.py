"""A `vllm serve` that only makes faults which the real one cannot be made to show on demand.

A request's `presence_penalty` is a delay, and its `seed` the status of an error inside the stream.
"""

import json
import signal
import sys
import time
from http.server import ThreadingHTTPServer

from tests.support.serving import Exchange

OPTIONS = dict(word.removeprefix("--").partition("=")[::2] for word in sys.argv[3:])


def answer(exchange):
    # Always loses the race between a client that reuses a connection and the server that closes it as idle.
    if getattr(exchange, "was_used", False):
        return exchange.hang_up()
    exchange.was_used = True
    if exchange.path == "/health":
        return exchange.reply()
    request = json.loads(exchange.body)
    time.sleep(request["presence_penalty"])
    choice = {"token_ids": [70], "logprobs": None, "finish_reason": "length"}
    events = [{"choices": [choice | {"index": index} for index in range(request["n"])]}]
    if request["seed"]:
        events = [{"error": {"message": "Not like that.", "code": request["seed"]}}]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    exchange.begin(200, len(body), {"Content-Type": "text/event-stream"})
    return exchange.wfile.write(body)


def crash(*_):
    """As vLLM does: a worker's error, and then many lines about the shutdown."""
    print("(Worker pid=7) WARNING Could not use a kernel: ImportError: no flash_attn")
    print("(Worker pid=7) ERROR RuntimeError: the cause")
    print("(APIServer pid=1) ERROR EngineDeadError: see the stack trace above\n" * 50)
    sys.exit(1)


signal.signal(signal.SIGUSR1, crash)
print("(Worker pid=7) ERROR ImportError: harmless\n(Worker pid=7) INFO Loading weights", flush=True)
server = ThreadingHTTPServer((OPTIONS["host"], int(OPTIONS["port"])), Exchange)
server.answer = answer
server.serve_forever()
