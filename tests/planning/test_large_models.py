import pytest

from slipway.core.errors import Code, SlipwayError
from slipway.planning.sizing import size_service
from slipway.settings import Settings
from tests.support.large_models import LARGE, save_large_model
from tests.support.submitting import check, inspect

pytestmark = pytest.mark.models

H200 = Settings(gpu_memory_gib=131)
# The bytes that a token adds to the cache of the layers that attend to everything, and how many H100s serve the model.
# The first is layers by key heads by their width, for keys and values, in 16 bits. DeepSeek publishes its 70,272.
EXPECTED = {
    "Qwen3-235B-A22B": (94 * 4 * 128 * 4, 4),
    "Qwen3-Next-80B-A3B": (12 * 2 * 256 * 4, 2),
    "Qwen3.5-27B": (16 * 4 * 256 * 4, 1),
    "Gemma 3 27B": (10 * 16 * 128 * 4, 1),
    "Gemma 4 31B": (10 * 4 * 512 * 4, 1),
    "gpt-oss-120b": (18 * 8 * 64 * 4, 1),
    "Mistral Small 3.1": (40 * 8 * 128 * 4, 1),
    "Llama 4 Scout": (12 * 8 * 128 * 4, 4),
    "DeepSeek V3": (70_272, None),
    "GLM-4.5": (92 * 8 * 128 * 4, 8),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.extended
def test_a_current_large_model_is_sized_as_it_is_served_in_practice(name, tmp_path):
    found = check(save_large_model(tmp_path, name), H200)
    plan, (cache, gpus) = found.accepted().model_copy(update={"service_size": None}), EXPECTED[name]
    build = plan.build("model")
    assert build.parameters / 1e9 == pytest.approx(LARGE[name].billions, rel=0.02)
    repairs = ("tower_names",) if name == "Gemma 3 27B" else ()  # Its tensors are named by transformers 5.
    assert (build.cache_bytes_per_token, build.repairs) == (cache, repairs)
    assert bool(build.state_bytes) == (name in ("Qwen3-Next-80B-A3B", "Qwen3.5-27B"))
    if gpus:
        assert size_service(plan, Settings()).gpus == gpus
    else:
        assert size_service(plan, H200).gpus == 8
        with pytest.raises(SlipwayError) as raised:
            size_service(plan, Settings())
        assert raised.value.code is Code.TOO_LARGE
    if build.parameters < 120e9 and "Next" not in name:  # `make bench` inspects all ten.
        inspect(tmp_path)
