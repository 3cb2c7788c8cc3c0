"""A small HTTP server in a thread, and waiting for things."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.answer(self)

    do_POST = do_PATCH = do_HEAD = do_GET  # noqa: N815

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def begin(self, status, length, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status=200, value=None, headers=None):
        body = json.dumps(value).encode()
        self.begin(status, len(body), {"Content-Type": "application/json", **(headers or {})})
        self.wfile.write(body)

    def hang_up(self):
        self.close_connection = True

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(answer):
    with _Server(("127.0.0.1", 0), Exchange) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def eventually(probe, timeout_s=180, every_s=0.25):
    deadline = time.monotonic() + timeout_s
    while not (found := probe()):
        assert time.monotonic() < deadline, f"still {found!r} after {timeout_s} s"
        time.sleep(every_s)
    return found


@contextmanager
def serving_app(app, within=nullcontext):
    """An ASGI app, under uvicorn. `within` is entered on its event loop."""
    import uvicorn

    from slipway_sandbox.home import free_port

    server = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_level="error"))

    async def serve():
        async with within():
            await server.serve()

    (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
    try:
        eventually(lambda: server.started, every_s=0.01)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


def predictions(text):
    """The least that a predictor answers."""
    prediction = {"model_input": "", "model_output": text, "reward_input": None, "candidates": []}
    return {"predictions": [prediction | {"input_tokens": 1, "output_tokens": 1, "finish_reason": "stop"}]}
