"""Runs vLLM's server as a child process, and finds in its output why it ended."""

import json
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

import httpx
import torch

from slipway.core.errors import Code, SlipwayError
from slipway.planning.plan import ADAPTERS_AT_ONCE, ENGINE_SHARE, Batch
from slipway.planning.pool import Pool
from slipway.submission.generation import MAX_STOP_WORDS, GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.blame import platform_fault
from slipway_predictor.engines.engine import Job, Sample
from slipway_predictor.engines.vllm_completions import KEEP_ALIVE_S, MODEL, Completions, Connections, failure
from slipway_predictor.images.vision import Vision
from slipway_predictor.reply_marks import MAX_CLOSINGS
from slipway_predictor.requests import Scored

_ERROR = re.compile(r"\b\w*Error: .{1,400}")
_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING)\b")
_PROCESS = re.compile(r"\bpid=(\d+)\)")
_WINDING_DOWN = re.compile(r"shut\w* ?down|terminat|exit|abort|kill|finished server|signal|SIG[A-Z]", re.IGNORECASE)
log = logging.getLogger(__name__)
_IMAGE_CACHE_GIB = 0.5  # In each of its processes.
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR")
# vLLM would give up on its own engine after ten minutes. The deploy task holds a deadline that fits the build.
_ENGINE_START_S = 24 * 3600


class VllmLog:
    """The cause is the first error that a process did not get over. Later ones follow from it, as NCCL's often do."""

    def __init__(self, *, takes_images: bool = False) -> None:
        self._takes_images = takes_images
        self._last_lines: deque[str] = deque(maxlen=8)
        self._errors: dict[str, str] = {}
        """Each process's first since it last made progress, oldest first. Some lines name no process."""

    def add(self, line: str) -> None:
        self._last_lines.append(line[:300])
        process = found[1] if (found := _PROCESS.search(line)) else ""
        if not (level := _LEVEL.search(line)):
            if _ERROR.search(line) or ("error: " in line and platform_fault(line)):
                self._errors.setdefault(process, line)
        elif level[0] == "INFO" and not _WINDING_DOWN.search(line):
            self._errors = {owner: error for owner, error in self._errors.items() if owner not in (process, "")}

    def forget_errors(self) -> None:
        """vLLM has shown that it is well."""
        self._errors = {}

    def explain_exit(self, code: int) -> SlipwayError:
        cause = next(iter(self._errors.values()), "")
        # Its last lines often only say that a worker failed, and a long message loses its end.
        said, lines = found[0] if (found := _ERROR.search(cause)) else "", "\n".join(self._last_lines)
        message = f"vLLM exited with code {code}. {said}\nIts last lines:\n{lines}"
        remedy = "Check that vLLM can serve this model and profile."
        remedy += " If it fails in the tower, set images to false." if self._takes_images else ""
        return platform_fault(cause) or SlipwayError(Code.MODEL_CRASHED, message, remedy)


class VllmEngine:
    def __init__(
        self,
        folder: Path,
        tokens: Tokens,
        params: GenerationParams,
        device: torch.device,
        *,
        gpus: int,
        batch: Batch,
        pool: Pool | None = None,
        kernels: Path | None = None,
        vision: Vision | None = None,
    ) -> None:
        """It keeps what it compiles in `kernels`."""
        self.at_once = batch.sequences  # vLLM runs as many of them as its cache has room for, and queues the rest.
        port, key = _free_port(), secrets.token_urlsafe()
        self._sockets = tempfile.TemporaryDirectory(prefix="slipway-")
        command = _command(folder, params, device, gpus, batch, port) + _image_options(vision)
        caches = {name: str(kernels.absolute() / name.lower()) for name in _CACHES if kernels}
        self._process = _launch(command + _adapter_options(pool), {"VLLM_API_KEY": key} | caches, self._sockets.name)
        self._log = VllmLog(takes_images=vision is not None)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        self._admin = httpx.Client(  # For the few calls that are not made on the event loop.
            base_url=(url := f"http://127.0.0.1:{port}"),
            headers={"Authorization": f"Bearer {key}"},
            timeout=300,
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,
        )
        self._connections = Connections(url, key)
        self._completions = Completions(self._connections, tokens)
        try:
            self._await_health()
        except BaseException:
            self.close()
            raise

    def connected(self) -> AbstractAsyncContextManager[None]:
        return self._connections.opened()

    async def run(self, job: Job) -> list[Sample]:
        return await self._completions.run(job)

    async def logprobs(self, tokens: list[int], top: int) -> list[Scored]:
        return await self._completions.logprobs(tokens, top)

    def for_member(self, name: str, tokens: Tokens, adapter: Path | None) -> "_Member":
        lora_name = secrets.token_hex(8) if adapter else None
        if adapter:
            self.call("/v1/load_lora_adapter", {"lora_name": lora_name, "lora_path": str(adapter.absolute())})
        return _Member(self, Completions(self._connections, tokens, lora_name or MODEL, salt=name), lora_name)

    def call(self, path: str, body: object) -> None:
        if (answer := self._admin.post(path, json=body)).is_error:
            raise failure(answer.status_code, answer.text)

    def check(self) -> None:
        if (code := self._process.poll()) is not None:
            self._relay.join(2)
            raise self._log.explain_exit(code)

    def close(self) -> None:
        self._admin.close()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # Its workers can outlive it.
        self._process.wait()
        self._sockets.cleanup()

    def _await_health(self) -> None:
        """Waits without a limit, since the deploy task enforces the deadline."""
        while True:
            self.check()
            with suppress(httpx.TransportError):
                if self._admin.get("/health", timeout=5).is_success:
                    return self._log.forget_errors()
            time.sleep(0.25)

    def _relay_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in filter(None, map(str.rstrip, output)):
                log.info("vllm: %s", line)
                self._log.add(line)


class _Member:
    def __init__(self, engine: VllmEngine, completions: Completions, lora_name: str | None) -> None:
        self.at_once, self._engine, self._completions, self._lora_name = engine.at_once, engine, completions, lora_name

    async def run(self, job: Job) -> list[Sample]:
        return await self._completions.run(job)

    async def logprobs(self, tokens: list[int], top: int) -> list[Scored]:
        return await self._completions.logprobs(tokens, top)

    def check(self) -> None:
        self._engine.check()

    def close(self) -> None:
        if self._lora_name:
            self._engine.call("/v1/unload_lora_adapter", {"lora_name": self._lora_name})


def _adapter_options(pool: Pool | None) -> list[str]:
    if not (pool and pool.adapter_rank):
        return []
    most = {"loras": ADAPTERS_AT_ONCE, "cpu-loras": pool.adapters_in_memory, "lora-rank": pool.adapter_rank}
    return ["--enable-lora", *(f"--max-{name}={value}" for name, value in most.items())]


def _image_options(vision: Vision | None) -> list[str]:
    if not vision:
        return ["--language-model-only"]
    return [
        *(f"--{name}={json.dumps(value)}" for name, value in vision.vllm_options.items()),
        "--enable-scale-out",  # For the route that takes tokens with images.
        "--allowed-media-domains=none.invalid",  # It gets only data: URLs, and by default would fetch any other.
        f"--mm-processor-cache-gb={_IMAGE_CACHE_GIB}",
    ]


def _command(
    folder: Path, params: GenerationParams, device: torch.device, gpus: int, batch: Batch, port: int
) -> list[str]:
    options = {
        "served-model-name": MODEL,
        "host": "127.0.0.1",
        "port": port,
        "max-model-len": params.window,
        "max-num-seqs": batch.sequences,
        "max-num-batched-tokens": batch.tokens,
        "scheduling-policy": "priority",  # So that callers take turns in its own queue too.
        "tensor-parallel-size": gpus,
        "generation-config": "vllm",
        "structured-outputs-config.backend": "guidance",  # The torch engine's too.
    }
    if device.type == "cuda":
        # vLLM takes a share of the whole GPU, and refuses to start if less is free.
        free, total = torch.cuda.mem_get_info()
        options["gpu-memory-utilization"] = round(ENGINE_SHARE * free / total, 3)
    flags = ["--no-use-tqdm-on-load", "--disable-uvicorn-access-log"]
    flags += ["--enforce-eager"] if device.type == "cpu" else []  # Compiling there takes minutes and a C++ compiler.
    return ["vllm", "serve", str(folder.absolute()), *(f"--{name}={value}" for name, value in options.items()), *flags]


def _launch(command: list[str], variables: dict[str, str], folder: str) -> subprocess.Popen[str]:
    environment = os.environ | {
        **variables,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",  # That is safe only on loopback, and behind a key.
        "VLLM_ENGINE_READY_TIMEOUT_S": str(_ENGINE_START_S),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_S),
        "VLLM_MAX_STOP_STRINGS": str(2 * MAX_STOP_WORDS + MAX_CLOSINGS),  # The submission's, request's and template's.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_RPC_BASE_PATH": ".",  # A socket's path may have only 107 characters.
        "HF_HUB_OFFLINE": "1",
    }
    try:
        return subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        )
    except FileNotFoundError:
        remedy = "Use the predictor's image, or set SLIPWAY_PREDICTOR_ENGINE=torch."
        raise SlipwayError(Code.IMAGE_UNAVAILABLE, "There is no `vllm` program here.", remedy) from None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port
