"""Plays battles in an arena. A rule stands in for your users: it prefers the longer reply.

OPENAI_API_KEY=KEY python examples/vote.py GATEWAY_URL ARENA
"""

import os
import sys

import httpx

url, arena = sys.argv[1:]
with httpx.Client(
    base_url=url, headers={"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}, timeout=120
) as app:
    for thing in ("sea", "moon", "wind", "rain", "snow", "sun", "night", "forest", "desert", "city"):
        messages = [{"role": "user", "content": f"Describe the {thing}."}]
        battle = app.post("/v1/battles", json={"model": arena, "messages": messages}).raise_for_status().json()
        a, b = (battle[side]["content"] for side in "ab")
        winner = "a" if len(a) > len(b) else "b" if len(b) > len(a) else "tie"
        app.post("/v1/feedback", json={"id": battle["id"], "winner": winner}).raise_for_status()
        print(f"{winner}: {max(a, b, key=len)!r}")
