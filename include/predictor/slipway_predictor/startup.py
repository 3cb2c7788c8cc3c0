"""Downloads, loads, warms up, and only then listens."""

from __future__ import annotations

import gc
import logging
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from slipway.chat.example import EXAMPLE_CHAT
from slipway.checkpoint.chat_template import no_chat_template
from slipway.core.errors import REPRODUCE_REMEDY, Code, SlipwayError
from slipway.pod_main import DOWNLOADED
from slipway.storage.builds import fetch_build
from slipway.storage.formats import Spec
from slipway.storage.store import Store
from slipway.storage.uris import open_store
from slipway_predictor.asking import Call
from slipway_predictor.blame import platform_fault
from slipway_predictor.engines.engine import Engine
from slipway_predictor.http.guard import guarded
from slipway_predictor.http.server import app_for, run_server

if TYPE_CHECKING:
    from slipway_predictor.predictor import Predictor

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Options:
    spec: str
    engine: str
    device: str
    gpus: int
    queue: int
    concurrency: int
    host: str
    port: int
    scratch: Path
    token_digest: str | None


def serve(options: Options) -> None:
    started = time.monotonic()
    # Until the server takes this signal over. Unwinding from here stops vLLM too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    spec = _read_spec(options.spec)
    with ExitStack() as stack:
        predictor = _load(spec, options, stack)
        gc.collect()
        gc.freeze()
        gc.enable()
        log.info("Ready after %.1f s, on port %d", time.monotonic() - started, options.port)
        app = app_for(predictor, spec, at_once=predictor.engine.at_once, queue=options.queue)
        served = guarded(app, options.token_digest) if options.token_digest else app
        run_server(served, options.host, options.port, check=predictor.engine.check)


def _read_spec(uri: str) -> Spec:
    folder, _, name = uri.rpartition("/")
    if not (data := open_store(folder or ".").read(name)):
        raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"There is no spec at {uri}.", "Redeploy the submission.")
    return Spec.read(data)


def _load(spec: Spec, options: Options, stack: ExitStack) -> Predictor:
    model, reward = options.scratch / "model", options.scratch / "reward"
    wanted = [(open_store(uri), folder) for uri, folder in ((spec.model_uri, model), (spec.reward_uri, reward)) if uri]
    started = time.monotonic()
    with ThreadPoolExecutor() as pool:
        downloads = [pool.submit(_download, store, folder) for store, folder in wanted]
        # These take seconds to import, which the downloads hide.
        from slipway_modeling.loading import choose_device
        from slipway_modeling.tokens import Tokens
        from slipway_predictor.engines.torch_engine import TorchEngine
        from slipway_predictor.engines.vllm_engine import VllmEngine
        from slipway_predictor.predictor import Predictor
        from slipway_predictor.reward import RewardModel

        log.info(DOWNLOADED, max(download.result() for download in downloads) - started)
    device, params = choose_device(options.device), spec.generation_params
    with _blamed_on("reward_repo"):
        # The reward model takes its memory first, since vLLM claims its share for good.
        ranker = RewardModel(reward, device, spec.reward_formatter or spec.formatter) if spec.reward_uri else None
        if ranker:  # On a CPU this only shows that it runs, so that a crash is put down to the right model.
            ranker.warm_up(*((params.window, params.candidates) if device.type == "cuda" else (2, 1)))
    with _blamed_on("model_repo"):
        tokens = Tokens(model, spec.formatter)
        if spec.formatter.native and not tokens.chat_template:
            raise no_chat_template("The model")
        engine: Engine
        if options.engine == "vllm":
            engine = VllmEngine(model, tokens, params, device, gpus=options.gpus, at_once=options.concurrency)
        else:
            engine = TorchEngine(model, params, device)
        predictor = Predictor(spec, tokens, stack.enter_context(closing(engine)), ranker)
        short = params.model_copy(update={"max_output_tokens": min(params.max_output_tokens, _WARM_UP_TOKENS)})
        predictor.predict(EXAMPLE_CHAT, Call(short))
    return predictor


def _download(store: Store, folder: Path) -> float:
    """Returns when it finished, by `time.monotonic`."""
    try:
        fetch_build(store, folder)
    except SlipwayError as error:
        if error.code is Code.STORAGE_UNAVAILABLE and not error.retryable:
            error.field = f"{folder.name}_build"  # Tells Airflow which build is damaged.
        raise
    return time.monotonic()


@contextmanager
def _blamed_on(field: str) -> Iterator[None]:
    try:
        yield
    except (SlipwayError, ImportError):  # A library that does not import is the image's fault.
        raise
    except Exception as error:
        log.exception("The model did not start")
        cause = f"{type(error).__name__}: {error}"
        crash = SlipwayError(Code.MODEL_CRASHED, f"The model did not start: {cause}", REPRODUCE_REMEDY, field=field)
        raise platform_fault(cause) or crash from error
