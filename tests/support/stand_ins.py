"""The predictor's real program, with one of the stand-ins for vLLM behind it."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from slipway_sandbox.home import free_port
from tests.support.commands import program
from tests.support.serving import eventually


@contextmanager
def predictor_on(stand_in, spec, folder, *options):
    """Yields its process and a client, once it is ready."""
    (folder / "spec.json").write_text(spec.model_dump_json())
    (folder / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tests.support.{stand_in} "$@"\n')
    (folder / "vllm").chmod(0o755)
    port = free_port()
    command = [program("slipway-predict"), folder / "spec.json", "--engine=vllm", f"--port={port}", *options]
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(Path(__file__).parents[2])}
    with (
        subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):

        def is_ready():
            assert process.poll() is None, process.stderr.read()
            with suppress(httpx.TransportError):
                return client.get("/").is_success

        try:
            eventually(is_ready)
            yield process, client
        finally:
            process.terminate()


def vllm_of(predictor):
    [child] = (each for each in psutil.Process(predictor.pid).children() if "serve" in each.cmdline())
    return child


def url_of(vllm):
    [port] = (word.removeprefix("--port=") for word in vllm.cmdline() if word.startswith("--port="))
    return f"http://127.0.0.1:{port}"
