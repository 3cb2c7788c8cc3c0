"""Has vLLM plan a model's key-value cache, with no weights and no GPU."""

import logging
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from slipway.core.text import printable, shorten
from slipway.planning.plan import LARGE_BATCH, SMALL_BATCH, CacheNeed

log = logging.getLogger(__name__)

_BLOCK_TOKENS = 32  # A GPU's blocks have 16. This is the least that vLLM takes on a CPU.
_LONGEST_S = 180


def plan_caches(folder: Path, window: int, gpu_counts: Sequence[int]) -> Iterator[CacheNeed]:
    """It uses vLLM's internals, on its CPU platform. So it has a process of its own, and no failure is the model's."""
    if not gpu_counts:
        return
    with multiprocessing.get_context("spawn").Pool(1, _prepare) as process:
        for gpus in gpu_counts:
            try:
                planned = process.apply_async(_plan_or_explain, (folder, window, gpus)).get(_LONGEST_S)
            except multiprocessing.TimeoutError:
                log.warning("vLLM did not plan the cache in time, so the estimate stands")
                return
            if isinstance(planned, CacheNeed):
                yield planned
            else:
                log.warning("vLLM cannot plan the cache for %d GPUs here, so the estimate stands: %s", gpus, planned)


def _prepare() -> None:
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def _plan_or_explain(folder: Path, window: int, gpus: int) -> CacheNeed | str:
    try:
        return _plan(folder, window, gpus)
    except Exception as error:
        return shorten(printable(" ".join(f"{type(error).__name__}: {error}".split())), 300)


def _plan(folder: Path, window: int, gpus: int) -> CacheNeed:
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
    from vllm.v1.kv_cache_interface import KVCacheLayout

    # It would turn off what only a GPU has, such as two steps under way at once, and that takes cache.
    current_platform.check_and_update_config = lambda _: None
    config = EngineArgs(
        str(folder),
        max_model_len=window,
        max_num_seqs=SMALL_BATCH.sequences,
        max_num_batched_tokens=SMALL_BATCH.tokens,
        block_size=_BLOCK_TOKENS,
        async_scheduling=True,
        language_model_only=True,
        skip_tokenizer_init=True,
        enforce_eager=True,
    ).create_engine_config()
    with set_current_vllm_config(config):
        layers = _cached_layers(config, gpus)
        resolve_kv_cache_layout(config, [[layout.name for layout in KVCacheLayout]], layers.values())
        groups, builder = planning.get_global_kv_cache_groups(config, [layers]), get_kv_cache_config_builder(config)

        def sequence_bytes(step_tokens: int) -> int:
            config.scheduler_config.max_num_batched_tokens = step_tokens
            return int(planning._max_memory_usage_bytes_from_groups(builder, config, groups))

        return CacheNeed(
            gpus=gpus,
            first_bytes={batch.tokens: sequence_bytes(batch.tokens) for batch in (SMALL_BATCH, LARGE_BATCH)},
            further_bytes=sequence_bytes(1),
            block_bytes=planning._pool_bytes_per_block_from_builder(builder, config, groups),
        )


def _cached_layers(config: Any, gpus: int) -> dict[str, Any]:
    """Of the first GPU's share of the model."""
    import torch
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

    if not parallel_state.model_parallel_is_initialized():
        with tempfile.TemporaryDirectory(prefix="slipway-") as meeting:
            parallel_state.init_distributed_environment(1, 0, f"file://{meeting}/ranks", 0, backend="gloo")
            parallel_state.initialize_model_parallel()
    # The other ranks need not exist, since nothing is computed.
    parallel_state.get_tp_group().world_size = config.parallel_config.tensor_parallel_size = gpus
    config.quant_config = None  # It changes no cache, and a CPU lacks most of its kernels.
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        initialize_model(config)
    current_platform.update_block_size_for_backend(config)
    layers: dict[str, Any] = get_kv_cache_layer_configs(config)
    return layers
