"""A `vllm serve` that streams at a GPU's pace: an event for each request in each step, or each `stream_interval`.

A step takes as long as Qwen3-8B's on an H100: 7 ms for one request, and 20 ms for 256.
"""

import asyncio
import json
import sys
import time

import uvloop
from aiohttp import web

OPTIONS = dict(word.removeprefix("--").partition("=")[::2] for word in sys.argv[3:])
_STEP_S, _STEP_S_FOR_EACH = 0.0069, 0.00005
_HEAD = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 0, "model": "model", "usage": None}


class Engine:
    def __init__(self):
        self.running, self.connections, self.most_at_once, self.requests, self.last = 0, 0, 0, 0, None
        self.places, self.has_work = asyncio.Semaphore(int(OPTIONS["max-num-seqs"])), asyncio.Event()
        self.stepped, self.is_going = asyncio.Event(), asyncio.Event()
        self.is_going.set()

    async def step(self):
        ends = 0
        while True:
            if not self.running:
                self.has_work.clear()
                await self.has_work.wait()
                ends = 0
            await self.is_going.wait()
            ends = max(ends, time.monotonic() - _STEP_S) if ends else time.monotonic()
            ends += _STEP_S + _STEP_S_FOR_EACH * self.running
            await asyncio.sleep(ends - time.monotonic())
            self.stepped.set()
            self.stepped.clear()
            await asyncio.sleep(0)

    async def complete(self, request):
        self.last = asked = await request.json()
        self.requests += 1
        self.connections += request.protocol._request_count == 1
        await (answer := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        async with self.places:
            self.running += 1
            self.most_at_once = max(self.most_at_once, self.running)
            self.has_work.set()
            try:
                sent, most, interval = 0, asked["max_tokens"], asked.get("stream_interval", 1)
                for made in range(1, most + 1):
                    await self.stepped.wait()
                    if made in (1, most, sent + interval):
                        places, sent = range(sent, made), made
                        await answer.write(b"".join(event(asked, index, places) for index in range(asked["n"])))
            finally:
                self.running -= 1
        await answer.write_eof(b"data: [DONE]\n\n")
        return answer

    async def control(self, request):
        """Says what it has seen. `?hold=1` stops its steps, and `?hold=0` lets them go on."""
        if hold := request.query.get("hold"):
            (self.is_going.clear if hold == "1" else self.is_going.set)()
        seen = ("running", "connections", "most_at_once", "requests", "last")
        return web.json_response({name: getattr(self, name) for name in seen})


def event(asked, index, places):
    prompt, count, ending = asked["prompt"], len(places), "length" if places.stop == asked["max_tokens"] else None
    words = prompt[len(prompt) // 2 :][:16]  # The user's, and not the template's.
    logprobs = {"token_logprobs": [-1.0] * count, "top_logprobs": [None] * count}
    choice = {
        "index": index,
        "text": " word" * count,
        "logprobs": None if asked.get("logprobs") is None else logprobs,
        "finish_reason": ending,
        "stop_reason": None,
        "prompt_token_ids": None if places.start else prompt,
        "token_ids": [words[place % len(words)] for place in places],
    }
    return f"data: {json.dumps(_HEAD | {'choices': [choice]})}\n\n".encode()


async def serve():
    engine, app = Engine(), web.Application()
    app.add_routes([web.get("/health", engine.control), web.post("/v1/completions", engine.complete)])
    await (runner := web.AppRunner(app, handler_cancellation=True, access_log=None)).setup()
    await web.TCPSite(runner, OPTIONS["host"], int(OPTIONS["port"]), backlog=2048).start()
    await engine.step()


uvloop.run(serve())
