"""A predictor that does no work, on each port that is given. A stream has 20 events a second."""

import asyncio
import sys

import uvloop
from aiohttp import web

from slipway.serving.access import TALLY


async def answer(request):
    body = await request.json()
    if not body.get("stream"):
        return web.json_response(
            {"replica": request.transport.get_extra_info("sockname")[1]}, headers={TALLY: "7 3 0 0"}
        )
    await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
    for _ in range(body["max_tokens"]):
        await response.write(b'data: {"choices": [{"index": 0, "delta": {"content": " word"}}]}\n\n')
        await asyncio.sleep(0.05)
    return response


async def main():
    await (runner := web.ServerRunner(web.Server(answer, access_log=None))).setup()
    for port in sys.argv[1:]:
        await web.TCPSite(runner, "127.0.0.1", int(port), backlog=1024).start()
    await asyncio.Event().wait()


uvloop.run(main())
