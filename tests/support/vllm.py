"""Stands in for `vllm serve`, and refuses what vLLM's completions API refuses or would silently default."""

import json
import os
import signal
import sys
import time
from http.server import ThreadingHTTPServer
from itertools import zip_longest
from pathlib import Path

from tokenizers import Tokenizer

from tests.support.serving import Exchange

OPTIONS = dict(word.removeprefix("--").partition("=")[::2] for word in sys.argv[3:])
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
TOKENIZER = Tokenizer.from_file(f"{sys.argv[2]}/tokenizer.json")
VOCABULARY = json.loads(Path(sys.argv[2], "config.json").read_bytes())["vocab_size"]


def broken_rules(request):
    rules = {
        "the model's name": request["model"] == OPTIONS["served-model-name"],
        "every sampling parameter": request.keys() >= SAMPLING,
        "no best_of": "best_of" not in request,
        "greedy has one candidate": request["temperature"] > 0 or request["n"] == 1,
        "few enough stop strings": len(request["stop"]) <= int(os.environ.get("VLLM_MAX_STOP_STRINGS", 4)),
        "no empty stop string": all(request["stop"]),
        "special tokens stop as ids": ("<|im_end|>" in request["stop"]) == (3 in request["stop_token_ids"]),
        "stop ids are in the vocabulary": all(0 <= index < VOCABULARY for index in request["stop_token_ids"]),
        "a bound on sequences": request["n"] <= int(OPTIONS.get("max-num-seqs", 1024)) <= 256,
        "no kernels from the Hub": os.environ.get("USE_HUB_KERNELS") == "0",
        "the prompt is token ids": all(isinstance(token, int) for token in request["prompt"]),
        "it fits": len(request["prompt"]) + request["max_tokens"] <= int(OPTIONS["max-model-len"]),
        "log-probabilities": request["logprobs"] is not None,
        "prompt_logprobs do not stream": bool(request.get("stream")) != ("prompt_logprobs" in request),
        "no towers": "language-model-only" in OPTIONS,
        "no telemetry": os.environ.get("VLLM_NO_USAGE_STATS") == "1",
    }
    return [rule for rule, holds in rules.items() if not holds]


def answer(exchange):
    # Always loses the race between a client that reuses a connection and the server that closes it as idle.
    if getattr(exchange, "was_used", False):
        return exchange.hang_up()
    exchange.was_used = True
    if exchange.path == "/health":
        return exchange.reply()
    if (
        exchange.path != "/v1/completions"
        or exchange.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}"
    ):
        return exchange.reply(401)
    if broken := broken_rules(request := json.loads(exchange.body)):
        return exchange.reply(400, broken)
    if (top := request.get("prompt_logprobs")) is not None:
        places = [{str(token): {"logprob": -token / 100, "rank": 2}} for token in request["prompt"][1:]]
        return (
            exchange.reply(200, {"choices": [{"prompt_logprobs": [None, *places]}]})
            if top >= 0
            else exchange.reply(400)
        )
    exchange.send_response(200)
    exchange.send_header("Content-Type", "text/event-stream")
    exchange.end_headers()
    exchange.hang_up()
    time.sleep(float(os.environ["VLLM_STAND_IN_DELAY_S"]))
    try:
        for choices in zip_longest(*(steps(request, n) for n in range(request["n"]))):
            for choice in filter(None, choices):
                exchange.wfile.write(f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n".encode())
                time.sleep(0.002)
        exchange.wfile.write(b"data: [DONE]\n\n")
    except ConnectionError:
        Path(os.environ["VLLM_STAND_IN_ERROR"]).with_name(
            f"aborted {TOKENIZER.decode(request['prompt'][-4:]).strip()[-4:]}"
        ).touch()
    return None


def steps(request, n):
    """Candidate n says " reply n", or what follows "Say:" in the prompt. Stop strings end it wherever they are."""
    said = TOKENIZER.decode(request["prompt"], False).partition("Say:")[2] or f" reply {n}"
    ids = [*TOKENIZER.encode(said, add_special_tokens=False).ids, request["stop_token_ids"][0]]
    for length, token in enumerate(ids, 1):
        word = next((word for word in request["stop"] if word in TOKENIZER.decode(ids[:length])), None)
        word = word or (token if token in request["stop_token_ids"] and length < len(ids) else None)
        reason = "stop" if word or length == len(ids) else "length" if length == request["max_tokens"] else None
        yield {
            "index": n,
            "text": "as another tokenizer\u2028decodes it",
            "token_ids": [token] if request.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": [-1.5 - n]},
            "finish_reason": reason,
            "stop_reason": word,
        }
        if reason:
            return


def crash(*_):
    """As vLLM does: a worker's error, and then many lines about the shutdown."""
    print("WARNING Could not use a kernel: ImportError: no flash_attn")
    print(f"(Worker pid=7) ERROR {Path(os.environ['VLLM_STAND_IN_ERROR']).read_text()}")
    print("(APIServer pid=1) ERROR EngineDeadError: see the stack trace above\n" * 50)
    sys.exit(1)


signal.signal(signal.SIGUSR1, crash)
server = ThreadingHTTPServer((OPTIONS["host"], int(OPTIONS["port"])), Exchange)
server.answer = answer
server.serve_forever()
