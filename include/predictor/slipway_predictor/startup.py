"""Downloads, loads, warms up, and only then listens."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from starlette.types import ASGIApp

from slipway import __version__
from slipway.chat.example import EXAMPLE_CHAT
from slipway.chat.formatter import preset
from slipway.checkpoint.chat_template import no_chat_template
from slipway.core.errors import Code, SlipwayError
from slipway.planning.plan import Batch
from slipway.planning.pool import Pool
from slipway.pod_main import DOWNLOADED, READY
from slipway.serving.service import QueueLimits
from slipway.settings import StorageSettings
from slipway.storage.cache import NodeCache, S3Address
from slipway.storage.formats import Spec
from slipway.storage.uris import open_store
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Kind
from slipway_predictor.blame import blamed_on
from slipway_predictor.engines.engine import SharedEngine
from slipway_predictor.files import Fetched, Files
from slipway_predictor.http.server import app_for, guarded, run_server
from slipway_predictor.http.workers import Workers
from slipway_predictor.requests import Call, Instance

if TYPE_CHECKING:
    from slipway_predictor.predictor import Predictor
    from slipway_predictor.reward import RewardModel

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = {"cpu": 2, "cuda": 16}  # A CPU has no kernels to tune.
_LEAST_SHARED_CANDIDATES = 8
_OBJECTS_A_COLLECTION = 20_000  # At Python's 700, the objects of open requests are looked through again and again.


@dataclass(frozen=True)
class Options:
    spec: str
    engine: str
    device: str
    gpus: int
    batch: int
    batch_tokens: int
    max_wait_s: float
    queue: int
    concurrency: int
    host: str
    port: int
    scratch: Path
    token_digest: str | None
    shared: str | None
    cache: Path | None
    cache_gb: float

    @property
    def limits(self) -> QueueLimits:
        return QueueLimits(wait_s=self.max_wait_s, places=self.queue, always_admitted=self.concurrency)


class _Loaded(NamedTuple):
    model: Fetched
    engine: SharedEngine
    reward: RewardModel | None
    predictor: Predictor


def serve(options: Options) -> None:
    started = time.monotonic()
    # Until the server takes this signal over. Unwinding from here stops vLLM too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    pool = Pool.model_validate_json(options.shared) if options.shared else None
    spec = _spec_of_base(pool) if pool else _read_spec(options.spec)
    address = S3Address(**StorageSettings.load().model_dump(include=set(S3Address.model_fields)))
    files = Files(options.scratch, NodeCache(options.cache, options.cache_gb * 1e9, address) if options.cache else None)
    with ExitStack() as stack:
        loaded = _load(spec, pool, options, files, stack)
        gc.collect()
        gc.freeze()
        gc.set_threshold(_OBJECTS_A_COLLECTION)
        gc.enable()
        if pool:
            app = _shared_app(loaded, options, files)
        else:
            app = app_for(loaded.predictor, spec, loaded.engine.at_once, options.limits)
        log.info(READY, time.monotonic() - started, options.port)
        served = guarded(app, options.token_digest) if options.token_digest else app
        # Not uvloop, which accepts one connection a pass, so that a probe would wait behind a whole crowd.
        asyncio.run(run_server(served, options.host, options.port, loaded.engine))


def _read_spec(uri: str) -> Spec:
    folder, _, name = uri.rpartition("/")
    if not (data := open_store(folder or ".").read(name)):
        raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"There is no spec at {uri}.", "Redeploy the submission.")
    return Spec.read(data)


def _spec_of_base(pool: Pool) -> Spec:
    """A shared service starts with no submitter's templates, so that none of them can keep it from starting."""
    reply = min(_WARM_UP_TOKENS["cuda"], pool.window // 2)
    candidates = max(pool.candidates, _LEAST_SHARED_CANDIDATES)
    params = GenerationParams(max_input_tokens=pool.window - reply, max_output_tokens=reply, best_of=candidates)
    uris = {"model_uri": pool.model_uri, "reward_uri": pool.reward_uri}
    return Spec(service="shared", formatter=preset(), generation_params=params, **uris)


def _load(spec: Spec, pool: Pool | None, options: Options, files: Files, stack: ExitStack) -> _Loaded:
    started = time.monotonic()

    def fetch(uri: str | None, kind: Kind) -> tuple[Fetched | None, float]:
        return stack.enter_context(files.build(uri, kind, kind)) if uri else None, time.monotonic() - started

    with ThreadPoolExecutor() as threads:
        downloads = threads.submit(fetch, spec.model_uri, "model"), threads.submit(fetch, spec.reward_uri, "reward")
        # These take seconds to import, which the downloads and their checksums hide.
        from slipway_modeling.loader import choose_device, kind_of
        from slipway_modeling.tokens import Tokens
        from slipway_predictor.engines.torch_engine import TorchEngine
        from slipway_predictor.engines.vllm_engine import VllmEngine
        from slipway_predictor.formats import Formats, vision_if_usable
        from slipway_predictor.predictor import Predictor
        from slipway_predictor.reward import RewardModel

        (model, model_s), (reward, reward_s) = (download.result() for download in downloads)
    assert model
    log.info(DOWNLOADED, max(model_s, reward_s))
    device, params = choose_device(options.device), spec.generation_params
    with blamed_on("reward_repo"):
        # The reward model takes its memory first, since vLLM claims its share for good.
        ranker = RewardModel(reward.folder, device, spec.reward_formatter or spec.formatter) if reward else None
        if ranker:  # On a CPU this only shows that it runs, so that a crash is put down to the right model.
            ranker.warm_up(*((params.window, params.candidates) if device.type == "cuda" else (2, 1)))
    batch = Batch(options.batch, options.batch_tokens)
    compiled_for = (
        f"{__version__} {options.engine} {options.gpus} {kind_of(device)} {params.window} {batch} {bool(pool)}"
    )
    with blamed_on("model_repo"), files.kernels(spec.model_uri, compiled_for) as kernels:
        tokens = Tokens(model.folder, spec.formatter)
        if spec.formatter.native and not tokens.chat_template:
            raise no_chat_template("The model")
        vision = vision_if_usable(model.folder, tokens, spec.chat_template_kwargs) if spec.images else None
        engine: SharedEngine
        with ThreadPoolExecutor(1) as thread:
            formats = thread.submit(Formats, spec, tokens, ranker, vision)  # While the engine loads.
            if options.engine == "vllm":
                engine = VllmEngine(
                    model.folder,
                    tokens,
                    params,
                    device,
                    gpus=options.gpus,
                    batch=batch,
                    pool=pool,
                    kernels=kernels,
                    vision=vision,
                )
            else:
                engine = TorchEngine(model.folder, params, device)
            stack.enter_context(closing(engine))
        predictor = Predictor(spec, formats.result(), engine)
        short = {"max_output_tokens": min(params.max_output_tokens, _WARM_UP_TOKENS[device.type])}
        asyncio.run(_warm_up(engine, predictor, "Hello" if pool else EXAMPLE_CHAT, params.model_copy(update=short)))
    return _Loaded(model, engine, ranker, predictor)


async def _warm_up(engine: SharedEngine, predictor: Predictor, instance: Instance, params: GenerationParams) -> None:
    async with engine.connected():
        await predictor.predict(instance, Call(params))


def _shared_app(loaded: _Loaded, options: Options, files: Files) -> ASGIApp:
    from slipway_predictor.sharing import Loading, Members, shared_app

    workers, loading = Workers(loaded.engine.at_once, options.limits), Loading(*loaded[:3], files)
    members = Members(open_store(options.spec), loading.load, workers)
    threading.Thread(target=members.follow, daemon=True).start()
    return shared_app(members, workers)
