"""An app that knows only an address and a key, and uses OpenAI's own client: OPENAI_API_KEY=… python ask.py URL"""

import sys

from openai import OpenAI

QUESTION = "List three things to see in Paris."

client = OpenAI(base_url=f"{sys.argv[1]}/v1")
print(f"> {QUESTION}")
messages = [{"role": "user", "content": QUESTION}]
for chunk in client.chat.completions.create(model="default", messages=messages, temperature=0, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print(f"\n(finish_reason: {chunk.choices[0].finish_reason})")
