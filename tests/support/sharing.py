"""A shared service's predictor, as its own program over folders."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from slipway.hub.repo import FolderRepo
from slipway.planning.plan import Size
from slipway.planning.pool import Pool
from slipway.serving.access import SUBMISSION
from slipway.storage.formats import SPEC_NAME
from slipway.storage.store import FolderStore
from slipway_quantizer.unmerged import build_adapter
from slipway_sandbox.home import free_port
from tests.support.adapters import PROMPT
from tests.support.serving import eventually

GREEDY = {"model": "default", "prompt": PROMPT, "temperature": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True}


def stored_adapter(adapter, base, destination, **options):
    build_adapter(FolderRepo(str(adapter)), FolderRepo(str(base)), FolderStore(destination), **options)
    return destination


@contextmanager
def predictor_process(*arguments):
    """Yields its process and a client, once it is ready."""
    command = [sys.executable, "-m", "slipway_predictor", *arguments, "--device=cpu", f"--port={(port := free_port())}"]

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    with subprocess.Popen(command) as process, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as http:
        try:
            eventually(is_ready, 600, 0.05)
            yield process, http
        finally:
            process.terminate()


class SharedService:
    def __init__(self, build, specs):
        self.build, self.specs = build, specs

    @contextmanager
    def running(self, *more, engine="torch"):
        size = Size(0, 0, 0, 0)
        limits = {"window": 512, "candidates": 1, "adapter_rank": 16, "room": 32, "largest_member": size, "size": size}
        pool = Pool(model_uri=str(self.build), reward_uri=None, **limits)
        options = f"--shared={pool.model_dump_json()}", f"--engine={engine}"
        with predictor_process(self.specs, *options, *more) as (self.process, self.http):
            yield self

    def add(self, name, spec, adapter=None):
        own = {"submission_id": name, "model_uri": str(self.build), "adapter_uri": adapter and str(adapter)}
        FolderStore(self.specs / name / "1").write(SPEC_NAME, spec.model_copy(update=own).model_dump_json().encode())

    def post(self, name, path, body=None):
        return self.http.post(path, json=body, headers={SUBMISSION: name})
