"""Which submissions take images, and what a build and its service have for them."""

import peft
import pytest
import transformers

from slipway.cluster.objects.arguments import source_options
from slipway.core.errors import SlipwayError
from slipway.planning.builds.recipe import Recipe
from slipway.planning.plan import Plan
from slipway.planning.sizing import fewest_gpus
from slipway.planning.template_check import TemplateCheck
from slipway.settings import Settings
from slipway.storage.formats import Manifest
from tests.support.adapters import save_adapter
from tests.support.commands import run
from tests.support.models import edit_json, edit_weights
from tests.support.submitting import check, inspect
from tests.support.templates import CHATML
from tools.catalog.images import Stock, error_after, picture, save_seeing_repo, seeing_predictor

pytestmark = pytest.mark.models

ON_VLLM = Settings(predictor_engine="vllm", predictor_device="cuda")


@pytest.fixture
def gemma(tmp_path):
    return save_seeing_repo("gemma3", tmp_path / "gemma")


def without_tower(tensors):
    for name in [name for name in tensors if "vision_tower" in name or "projector" in name]:
        del tensors[name]


def test_a_model_that_can_see_takes_images_and_turning_them_off_saves_memory(gemma):
    limits = {"max_input_tokens": 64, "max_output_tokens": 8}
    seeing, blind = (check(gemma, ON_VLLM, images=images, **limits).plan for images in (None, "false"))
    assert (seeing.takes_images, blind.takes_images) == (True, False)
    assert blind.build("model").gpu_bytes < seeing.build("model").gpu_bytes
    assert blind.service_size.memory_bytes < seeing.service_size.memory_bytes
    small = ON_VLLM.model_copy(update={"gpu_memory_gib": 2.7, "gpus_per_pod": 1})
    assert fewest_gpus(blind, small) == 1
    with pytest.raises(SlipwayError, match="at most 1"):
        fewest_gpus(seeing, small)


@pytest.mark.parametrize(
    ("spoil", "conf", "why"),
    [
        (lambda repo: edit_weights(repo, without_tower), {}, "lack the tower"),
        (lambda repo: [file.unlink() for file in repo.glob("*processor_config.json")], {}, "processor_config.json"),
        (lambda repo: (repo / "chat_template.jinja").write_text(CHATML), {}, "template has no place"),
        (str, {"formatter": "gemma"}, "formatter native"),
        (str, {"placement": "shared"}, "shared service"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_that_cannot_is_served_as_text_with_the_reason_unless_it_insists(gemma, spoil, conf, why):
    spoil(gemma)
    found = check(gemma, **conf)
    [warning] = (each for each in found.warnings if each.code == "no_images")
    [error] = check(gemma, images=True, **conf).errors
    assert (found.plan.takes_images, why in warning.message, why in error.message) == (False, True, True)


def test_the_inspector_refuses_a_processor_that_fails_only_if_images_are_required_and_half_a_tower_always(gemma):
    def inspect_with(images):
        inspect(gemma, template=TemplateCheck(variables={}, max_input_tokens=256, images=images))

    edit_weights(gemma, lambda tensors: tensors.pop("vision_tower.post_layernorm.weight"))
    with pytest.raises(SlipwayError, match="which images need"):
        inspect_with("wanted")
    edit_json(gemma / "preprocessor_config.json", size={"sides": 3})
    inspect_with("wanted")
    with pytest.raises(SlipwayError, match="give images"):
        inspect_with("required")


def test_an_adapters_part_for_the_tower_is_merged_unless_the_plan_was_pinned_without_it(gemma, tmp_path):
    auto, adapter = transformers.Gemma3ForConditionalGeneration, tmp_path / "adapter"
    save_adapter(adapter, gemma, auto=auto, target_modules=r".*(vision_tower.*fc2|layers\.0.*q_proj)", lora_alpha=256)
    plan = check(adapter, profile="none").plan
    earlier = Plan.model_validate(plan.model_dump(exclude={"builds": {0: {"image_bytes", "skips_towers"}}}))
    assert (plan.takes_images, earlier.takes_images) == (True, False)
    for name, each in (("new", plan), ("earlier", earlier)):
        done = run("slipway-quantize", adapter, tmp_path / name, "--measure", *source_options(each.build("model")))
        assert done.returncode == 0, done.stderr
    new, old = (Manifest.read((tmp_path / name / "manifest.json").read_bytes()) for name in ("new", "earlier"))
    assert (Recipe.of(new), old.repairs) == (Recipe.of(plan.build("model")), ("adapter_towers",))
    stock = Stock(gemma)
    stock.model = peft.PeftModel.from_pretrained(stock.model, adapter)
    with seeing_predictor(tmp_path / "new", None) as merged, seeing_predictor(tmp_path / "earlier", None) as skipped:
        assert error_after(merged, stock, picture(1)) < 0.05 < 0.2 < error_after(skipped, stock, picture(1))
