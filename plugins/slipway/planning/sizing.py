"""The GPUs, CPUs, memory, disk and time that a build or a service gets."""

import math
from dataclasses import replace

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import format_size
from slipway.planning.plan import (
    ADAPTERS_AT_ONCE,
    ENGINE_SHARE,
    LARGE_BATCH,
    REWARD_BATCH_TOKENS,
    SMALL_BATCH,
    Batch,
    BuildPlan,
    CacheNeed,
    Plan,
    Size,
)
from slipway.settings import Settings
from slipway.submission.model import Profile

GIB = 1 << 30
_SPARE = 1.1
_START_S = 300
"""For imports and warming up, whatever the model's size."""
_LOAD_S_PER_GB = 10
"""For reading a downloaded build into the GPUs, compiling its layers and capturing CUDA graphs."""
_LARGE_MODEL_BYTES = 32e9
"""Past this size a quantizer gets more CPUs, since hashing and TLS would otherwise keep its GPU waiting."""
_MEASURING, _CALIBRATING = 2_000, 60_000
"""Floating-point operations for each parameter."""
_CPU_FLOPS, _GPU_FLOPS = 1e10, 2e12
"""The slowest rates that deadlines allow for."""
_MIN_LAYER_GIB = 8
_ENGINE_BYTES = {SMALL_BATCH: 2 * GIB, LARGE_BATCH: 8 * GIB}
"""For an engine's activations, logits and CUDA graphs."""
_CUDA_CONTEXT_BYTES = GIB // 2
_IMAGE_HOST_BYTES = 3 * GIB
"""For requests' bodies, decoding two of the largest images, and the caches of the predictor and of vLLM."""
_LARGE_GPU_GIB = 70
_STEPS_UNDER_WAY = 2
"""A sliding layer keeps the tokens of that many steps, beside its window."""
_PADDING = 1.2
"""Where a model has layers of several kinds, vLLM pads them to groups and blocks of one size."""


def pin_sizes(plan: Plan, settings: Settings) -> Plan:
    """Records each pod's size in the plan, so that a retry or a redeploy gets the pod that was checked."""
    builds = tuple(
        build.model_copy(update={"quantizer_size": size_quantizer(build, settings)}) for build in plan.builds
    )
    return plan.model_copy(update={"builds": builds, "service_size": size_service(plan, settings)})


def with_cache_needs(plan: Plan, needs: tuple[CacheNeed, ...], settings: Settings) -> Plan:
    """Sizes the service again, by what vLLM itself has planned."""
    if not needs:
        return plan
    builds = tuple(
        build.model_copy(update={"cache_needs": needs}) if build.kind == "model" else build for build in plan.builds
    )
    plan = plan.model_copy(update={"builds": builds, "service_size": None})
    return plan.model_copy(update={"service_size": size_service(plan, settings)})


def size_quantizer(build: BuildPlan, settings: Settings) -> Size:
    size = build.quantizer_size or _new_quantizer_size(build, settings)
    operations = build.parameters * (_CALIBRATING if build.calibration else _MEASURING if build.measured else 0)
    computing_s = math.ceil(operations / (_GPU_FLOPS if size.gpus else size.cpus * _CPU_FLOPS))
    return replace(size, running_s=_time_for(build.source_bytes, settings) + computing_s)


def _new_quantizer_size(build: BuildPlan, settings: Settings) -> Size:
    gpus = 0 if build.profile is Profile.NONE else settings.quantizer_gpus
    # The same for any model, plus CUDA's context or torch's, plus a pickled file, which is loaded whole.
    memory = (4 if gpus else 2) * GIB + build.scratch_bytes
    return Size(
        gpus=gpus,
        memory_bytes=memory + build.host_bytes + (0 if gpus else build.device_bytes),
        scratch_bytes=GIB + build.scratch_bytes + build.disk_bytes,
        running_s=0,
        cpus=settings.quantizer_cpus * min(2, max(1, build.source_bytes / _LARGE_MODEL_BYTES)),
    )


def can_run_by_layer(build: BuildPlan, settings: Settings) -> bool:
    """Whether one layer fits in a GPU's memory. A pod without a GPU is not given more than that either."""
    return build.device_bytes * _SPARE <= max(settings.gpu_memory_gib, _MIN_LAYER_GIB) * GIB


def size_inspector(settings: Settings) -> Size:
    """For any model, since it reads no weights. vLLM works in further processes."""
    memory = (4 if settings.predictor_engine == "vllm" else 2) * GIB
    return Size(gpus=0, memory_bytes=memory, scratch_bytes=GIB, running_s=2 * _START_S)


def size_service(plan: Plan, settings: Settings) -> Size:
    models = [build for build in plan.builds if build.kind != "adapter"]  # A shared service has room for those.
    stored = sum(build.stored_bytes for build in models)
    running_s = _time_for(stored, settings) + int(_LOAD_S_PER_GB * stored / 1e9)
    if plan.service_size:
        return replace(plan.service_size, running_s=running_s)
    gpus, batch = fewest_gpus(plan, settings), SMALL_BATCH
    if settings.predictor_device == "cpu":
        # The torch engine computes in 32 bits, and holds the stored weights too while it loads.
        gpus, memory = 0, 3 * GIB // 2 + stored + sum(6 * build.parameters for build in models)
        memory += 2 * estimate_cache(plan, 1).further_bytes * plan.submission.generation_params.candidates
    else:
        batch = _largest_batch(plan, gpus, settings)
        # Weights pass through host memory a shard at a time; each rank has a process of its own.
        memory = (8 + 4 * gpus) * GIB + 2 * _reward_bytes(plan)
    memory += _IMAGE_HOST_BYTES if plan.takes_images else 0
    # Each further rank spins on a core of its own, and keeps its own compiled kernels on disk.
    further_ranks = max(0, gpus - 1)
    return Size(
        gpus=gpus,
        memory_bytes=memory,
        scratch_bytes=int(stored * _SPARE) + (4 + 2 * further_ranks) * GIB,
        running_s=running_s,
        cpus=settings.predictor_cpus + 2 * further_ranks,
        batch=batch,
    )


def gpu_counts(plan: Plan, settings: Settings) -> list[int]:
    """Those that the model may be split among."""
    most = min(settings.gpus_per_pod, plan.build("model").max_parallel)
    return [1 << power for power in range(most.bit_length())]


def fewest_gpus(plan: Plan, settings: Settings) -> int:
    for gpus in gpu_counts(plan, settings):
        if _bytes_per_gpu(plan, gpus, settings) <= settings.gpu_memory_gib * GIB:
            return gpus
    model, cache, reward = plan.build("model"), _cache_bytes(plan, 1, SMALL_BATCH, settings), _reward_bytes(plan)
    split = "" if settings.gpus_per_pod <= model.max_parallel else ", since its layers split no further"
    raise SlipwayError(
        Code.TOO_LARGE,
        f"{model.repo} needs {format_size(model.gpu_bytes)} for weights as {model.profile}, {format_size(cache)} for "
        f"its key-value cache and {format_size(reward)} for a reward model, with room for the engine. "
        f"It can have at most {gpus} of the platform's {settings.gpu_memory_gib:g} GiB GPUs{split}.",
        "Choose a smaller model or profile (w4a16 is the smallest), or lower best_of or max_input_tokens.",
        field="model_repo",
    )


def _largest_batch(plan: Plan, gpus: int, settings: Settings) -> Batch:
    """That these GPUs have room for. A large one is never a reason for more of them."""
    memory, batch = settings.gpu_memory_gib * GIB, SMALL_BATCH
    if settings.gpu_memory_gib >= _LARGE_GPU_GIB and _bytes_per_gpu(plan, gpus, settings, LARGE_BATCH) <= memory:
        batch = LARGE_BATCH
    if not plan.build("model").state_bytes:
        return batch
    # vLLM does not start a recurrent model with more sequences than its cache has blocks.
    room = ENGINE_SHARE * (memory - _CUDA_CONTEXT_BYTES) - _ENGINE_BYTES[batch] - _weight_bytes(plan, gpus)
    blocks = int(room / _SPARE / _cache_need(plan, gpus).block_bytes)
    return replace(batch, sequences=max(1, min(batch.sequences, blocks)))


def has_room_to_spare(plan: Plan, gpus: int, settings: Settings) -> bool:
    """For a window that nobody asked for. It must never be what makes a service fail, so this is the stricter test."""
    params = plan.submission.generation_params
    batch = min(params.window * params.candidates, max(params.window, REWARD_BATCH_TOKENS))
    # A layer's activations for one token take about twice the square root of a model's parameters, in bytes.
    working = sum(2 * math.sqrt(build.parameters) * batch for build in plan.builds if build.kind == "reward")
    if settings.predictor_device == "cuda":
        working += _ENGINE_BYTES[SMALL_BATCH]
    elif 2 * plan.build("model").parameters * params.max_input_tokens > _cpu_operations(settings):
        return False
    return _bytes_per_gpu(plan, gpus, settings) + working <= settings.gpu_memory_gib * GIB


def _cpu_operations(settings: Settings) -> float:
    """What a service on CPUs can compute while the gate waits for one request."""
    return settings.predictor_cpus * _CPU_FLOPS * settings.stress_max_s


def _bytes_per_gpu(plan: Plan, gpus: int, settings: Settings, batch: Batch = SMALL_BATCH) -> float:
    held = _weight_bytes(plan, gpus) + _cache_bytes(plan, gpus, batch, settings)
    # On a small GPU, a tenth is less than the engine itself needs.
    with_engine = (held + _ENGINE_BYTES[batch]) / ENGINE_SHARE + _CUDA_CONTEXT_BYTES
    return max(_SPARE * held, with_engine if settings.predictor_device == "cuda" else 0)


def _weight_bytes(plan: Plan, gpus: int) -> float:
    model = plan.build("model")
    # vLLM takes the same share of every GPU, so what the reward model uses of one is lost on all.
    return model.gpu_bytes / gpus + _reward_bytes(plan) + ADAPTERS_AT_ONCE * model.adapter_bytes + model.image_bytes


def _reward_bytes(plan: Plan) -> int:
    return sum(build.gpu_bytes for build in plan.builds if build.kind == "reward")


def _cache_bytes(plan: Plan, gpus: int, batch: Batch, settings: Settings) -> int:
    """On each GPU, for the requests that a service is sized for."""
    need, sequences = _cache_need(plan, gpus), settings.sized_requests * plan.submission.generation_params.candidates
    first = need.first_bytes[batch.tokens] if settings.predictor_engine == "vllm" else need.further_bytes
    return first + (sequences - 1) * need.further_bytes


def _cache_need(plan: Plan, gpus: int) -> CacheNeed:
    planned = (need for need in plan.build("model").cache_needs if need.gpus == gpus)
    return next(planned, None) or estimate_cache(plan, gpus)


def estimate_cache(plan: Plan, gpus: int) -> CacheNeed:
    """For preflight, which has no vLLM to ask."""
    window, model = plan.submission.generation_params.window, plan.build("model")

    def sequence_bytes(step_tokens: int) -> int:
        sliding = min(window, model.sliding_window + _STEPS_UNDER_WAY * step_tokens)
        padded = model.sliding_cache_bytes_per_token * sliding + model.state_bytes
        split = min(gpus, model.cache_parallel or gpus)
        return math.ceil((model.cache_bytes_per_token * window + _PADDING * padded) / split)

    return CacheNeed(
        gpus=gpus,
        first_bytes={batch.tokens: sequence_bytes(batch.tokens) for batch in _ENGINE_BYTES},
        further_bytes=sequence_bytes(0),
        block_bytes=math.ceil(_PADDING * model.state_bytes / gpus),
    )


def _time_for(transferred_bytes: int, settings: Settings) -> int:
    return _START_S + math.ceil(transferred_bytes / (settings.min_transfer_mb_s * 1e6))
