from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.checkpoint.family.architectures import ARCHITECTURES
from slipway.checkpoint.family.dimensions import Dimensions
from slipway.checkpoint.reader import Checkpoint
from slipway.checkpoint.weights.files import WeightFile
from slipway.checkpoint.weights.slots import Slot
from slipway.checkpoint.weights.tensors import Tensor
from slipway.core.errors import Code, SlipwayError
from slipway.planning.builds.estimates import plan_build
from slipway.planning.builds.layout import lay_out
from slipway.planning.builds.recipe import Recipe
from slipway.planning.plan import LARGE_BATCH, SMALL_BATCH, BuildPlan, Plan
from slipway.planning.pool import Pool
from slipway.planning.sizing import GIB, pin_sizes, size_quantizer, size_service, with_cache_needs
from slipway.settings import Settings
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Profile, Submission
from tests.support.plans import cache_need, small_plan

KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The family, the sizes above, and billions of parameters. All have 8 key heads of 128.
SHAPES = {
    "7B": ("mistral", (32_000, 4096, 14_336, 32, 32), 7.2),
    "12B": ("mistral", (131_072, 5120, 14_336, 40, 32), 12.2),
    "15B": ("llama", (128_256, 4096, 14_336, 64, 32), 15.0),
    "22B": ("mistral", (32_768, 6144, 16_384, 56, 48), 22.2),
    "Qwen2.5-72B": ("llama", (152_064, 8192, 29_568, 80, 64), 72.7),
    "8x7B": ("mixtral", (32_000, 4096, 14_336, 32, 32), 46.7),
}
GPT2_XL = BuildPlan(
    kind="reward",
    repo="a/reward",
    commit="c",
    profile="none",
    source_bytes=6_230_000_000,
    stored_bytes=6_230_000_000,
    parameters=1_557_000_000,
    gpu_bytes=3_115_000_000,
)


def plan_for(shape, profile="w8a16", **params):
    family, sizes, _ = SHAPES[shape]
    config = dict(zip(KEYS, sizes, strict=True)) | {"num_key_value_heads": 8, "head_dim": 128}
    dimensions = Dimensions.of(config, ARCHITECTURES[family], "a/b")
    slots = {
        (name := f"{module.format(layer=layer, expert=expert)}.weight"): Slot(
            name, role, tuple(getattr(dimensions, size) for size in shape), pattern=f"{module}.weight", layer=layer
        )
        for module, (role, *shape) in ARCHITECTURES[family].modules.items()
        for layer in range(dimensions.layers)
        for expert in range(dimensions.experts)
    }
    file = WeightFile("model.safetensors", [Tensor(name, "BF16", slot.shape) for name, slot in slots.items()])
    size = SimpleNamespace(size=sum(tensor.nbytes for tensor in file.tensors))
    repo = SimpleNamespace(name="a/b", commit="c", files={file.name: size})
    checkpoint = Checkpoint(repo, config, [file], sizes[0], ARCHITECTURES[family], dimensions, slots)
    submission = Submission(model_repo="a/b", generation_params=GenerationParams(**params))
    return Plan(submission=submission, builds=(plan_build(lay_out(checkpoint, Profile(profile)), "model"), GPT2_XL))


@pytest.mark.parametrize(
    ("shape", "gpus_by_memory"),
    [
        ("7B", {24: 1, 48: 1, 80: 1}),
        ("12B", {24: 1, 48: 1, 80: 1}),
        ("15B", {24: 2, 48: 1, 80: 1}),
        ("22B", {24: 2, 48: 1, 80: 1}),
        ("8x7B", {24: 4, 48: 2, 80: 1}),
    ],
)
def test_a_service_gets_the_fewest_gpus_that_hold_it(shape, gpus_by_memory):
    plan = plan_for(shape)
    assert plan.build("model").parameters / 1e9 == pytest.approx(SHAPES[shape][2], abs=0.06)
    assert {gib: size_service(plan, Settings(gpu_memory_gib=gib)).gpus for gib in gpus_by_memory} == gpus_by_memory


def test_the_cache_grows_with_best_of_window_and_the_requests_that_it_is_sized_for():
    # 128 KiB a token, for 8,256 tokens, 32 candidates and 2 requests, is 64.5 GiB.
    plan = plan_for("7B", max_input_tokens=8192, best_of=32)
    assert [size_service(plan, Settings(sized_requests=n)).gpus for n in (1, 2, 4)] == [1, 2, 2]
    assert size_service(plan, Settings(concurrency=256)) == size_service(plan, Settings())


def with_model(plan, **fields):
    return plan.model_copy(update={"builds": (plan.build("model").model_copy(update=fields),)})


def test_a_large_batch_needs_a_large_gpu_with_room_and_never_takes_a_second_one():
    def sized(gib, weights_gib):
        size = size_service(with_model(plan_for("7B"), gpu_bytes=weights_gib * GIB), Settings(gpu_memory_gib=gib))
        return size.gpus, size.batch

    assert [sized(80, 8), sized(48, 8), sized(80, 69)] == [(1, LARGE_BATCH), (1, SMALL_BATCH), (1, SMALL_BATCH)]


def test_a_recurrent_model_gets_no_more_sequences_than_its_cache_has_blocks():
    plan = with_model(plan_for("7B"), gpu_bytes=60 * GIB, state_bytes=GIB // 8)
    assert 20 < size_service(plan, Settings()).batch.sequences < (80 - 60) * 8


@pytest.mark.parametrize(("planned_gib", "gpus"), [(1, 1), (40, 2), (400, None)])
def test_what_vllm_has_planned_replaces_the_estimate(planned_gib, gpus):
    plan = pin_sizes(plan_for("7B", max_input_tokens=8192, best_of=32), Settings())
    assert plan.service_size.gpus == 2
    needs = tuple(cache_need(count, 2 * planned_gib * GIB // count) for count in (1, 2, 4, 8))
    if gpus:
        assert with_cache_needs(plan, needs, Settings()).service_size.gpus == gpus
    else:
        with pytest.raises(SlipwayError, match="key-value cache"):
            with_cache_needs(plan, needs, Settings())


def test_a_shared_service_has_memory_for_each_ranks_copy_of_the_adapters_that_vllm_keeps():
    plan = with_model(plan_for("8x7B"), adapter_bytes=GIB // 4, adapter_rank=64)
    pool = Pool.of(plan, "s3://b/model", None, Settings(gpu_memory_gib=22))
    assert (pool.size.gpus, pool.room, pool.adapters_in_memory) == (4, 32, 8)
    assert pool.size.memory_bytes - pool.largest_member.memory_bytes > 4 * 8 * GIB // 4


@pytest.mark.parametrize(("shape", "group", "most_gpus"), [("7B", None, 8), ("Qwen2.5-72B", 64, 2)])
def test_a_large_dense_model_gets_groups_by_which_it_can_be_split(shape, group, most_gpus):
    build = plan_for(shape, "w4a16").build("model")
    assert (build.narrow_group, min(8, build.max_parallel)) == (group, most_gpus)
    # So a build that a release made with groups of 128 is not taken for this one.
    assert str(Recipe.of(build)) == "1 c w4a16" + (f" group={group}" if group else "")
    assert size_service(plan_for(shape, "w4a16"), Settings(gpu_memory_gib=44)).gpus == (2 if group else 1)


def test_what_no_pod_can_hold_is_too_large():
    with pytest.raises(SlipwayError, match="w4a16") as raised:
        size_service(plan_for("8x7B", "none"), Settings(gpu_memory_gib=24, gpus_per_pod=4))
    assert raised.value.code is Code.TOO_LARGE


def test_scratch_space_and_deadlines_grow_with_the_build_and_the_quantizers_memory_does_not():
    small, large, settings = plan_for("7B"), plan_for("8x7B"), Settings()
    assert size_service(large, settings).scratch_bytes > sum(build.stored_bytes for build in large.builds)
    assert size_service(large, settings).running_s > size_service(small, settings).running_s
    pods = [size_quantizer(plan.build("model"), settings) for plan in (small, large)]
    assert pods[0].memory_bytes == pods[1].memory_bytes
    assert pods[0].running_s < pods[1].running_s
    assert (pods[0].cpus, pods[1].cpus) == (4, 8)


def test_each_further_gpu_brings_cpus_and_disk():
    one, four = (size_service(plan_for("8x7B"), Settings(gpu_memory_gib=gib)) for gib in (80, 24))
    assert (one.gpus, one.cpus, four.gpus, four.cpus) == (1, 4, 4, 10)
    assert four.scratch_bytes > one.scratch_bytes


PLAN = plan_for("22B")


@given(st.floats(8, 200), st.integers(1, 16))
def test_the_count_is_a_power_of_two_with_a_tenth_to_spare(gib, most):
    try:
        gpus = size_service(PLAN, Settings(gpu_memory_gib=gib, gpus_per_pod=most)).gpus
    except SlipwayError:
        assert gib < 33
    else:
        assert gpus in (1, 2, 4, 8, 16)
        assert gpus <= most
        assert gpus * gib * GIB >= 1.1 * sum(build.gpu_bytes for build in PLAN.builds)


def test_a_model_that_nearly_fills_a_small_gpu_leaves_the_engine_its_own_room():
    def gpus(held_gib):
        model = small_plan().build("model").model_copy(update={"gpu_bytes": held_gib * GIB, "max_parallel": 2})
        return size_service(small_plan().model_copy(update={"builds": (model,)}), Settings(gpu_memory_gib=24)).gpus

    assert (gpus(20), gpus(21)) == (1, 2)
