"""Runs a repo's chat template, which is a stranger's program, in a process that is bounded in time and memory."""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from slipway.chat.prompts.template_calls import TemplateRefusedError
from slipway.core.errors import Code, SlipwayError
from slipway_modeling import template_process


class TemplateOverLimitError(Exception):
    pass


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, object]) -> None:
        self._request = {**variables, "chat_template": source}
        self._one_at_a_time = threading.Lock()
        self._start()

    def __call__(self, messages: Sequence[Mapping[str, object]], add_generation_prompt: bool) -> str:
        request = self._request | {"conversations": [messages], "add_generation_prompt": add_generation_prompt}
        with self._one_at_a_time:
            answer = self._ask(json.dumps(request))
        if "refused" in answer:
            raise TemplateRefusedError(answer["refused"])
        if "over" in answer:
            raise TemplateOverLimitError(f"the chat template {answer['over']}")
        return answer["text"]

    def _start(self) -> None:
        environment = {
            name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", template_process.__file__],
            env=environment | {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"},  # And no credentials.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._stop = weakref.finalize(self, _stop, self._process)

    def _ask(self, line: str) -> dict[str, str]:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return dict(json.loads(answer))
        code = self._process.wait()
        self._stop()
        self._start()
        if code == -signal.SIGPROF:
            return {"over": f"ran for more than {template_process.MAX_CPU_S} s"}
        raise SlipwayError(Code.INTERNAL_ERROR, f"The chat template's process ended with code {code}.", "Retry.")


def _stop(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
