"""`profile: auto`, and when a build is calibrated and measured."""

import pytest

from slipway.cluster.objects.arguments import quantizer_arguments
from slipway.core.errors import Code
from slipway.planning.builds.recipe import Recipe
from slipway.planning.plan import CalibrationSuite
from slipway.settings import Settings
from slipway.submission.intake.validate import validate
from slipway.submission.model import Policy
from slipway.submission.resubmit import resubmission_conf
from tests.support.large_models import save_large_model
from tests.support.submitting import check, codes

pytestmark = pytest.mark.models

BY_ACCURACY = ["none", "w8a16", "fp8", "w8a8", "w4a16"]


@pytest.fixture(scope="module")
def gemma_27b(tmp_path_factory):
    return save_large_model(tmp_path_factory.mktemp("large") / "model", "Gemma 3 27B")


@pytest.mark.parametrize(("gib", "expected"), [(80, "none"), (48, "w8a16"), (32, "w4a16"), (13, "w8a16")])
def test_auto_is_the_most_accurate_of_the_profiles_that_need_the_fewest_gpus(gib, expected, gemma_27b):
    settings = Settings(gpu_memory_gib=gib)
    plans = {profile: check(gemma_27b, settings, profile=profile).plan for profile in BY_ACCURACY}
    best = min(filter(None, plans.values()), key=lambda plan: plan.service_size.gpus)
    assert check(gemma_27b, settings, profile="auto").plan == best
    assert best.submission.profile == expected


def test_auto_leaves_out_what_the_gpus_cannot_serve_and_names_the_smallest_when_none_fits(gemma_27b):
    old = Settings(gpu_memory_gib=32, gpu_compute_capability=7.0)
    assert check(gemma_27b, old, profile="auto").plan.submission.profile == "none"
    [error] = check(gemma_27b, Settings(gpu_memory_gib=1), profile="auto").errors
    assert (error.code, "as w4a16" in error.message) == (Code.TOO_LARGE, True)


def test_auto_is_never_a_reports_profile_and_a_resubmit_keeps_it_unless_told_otherwise():
    asked = validate({"model_repo": "a/b", "profile": " Auto", "calibrate": "true"}, Policy()).accepted()
    assert asked.model_dump(mode="json")["profile"] == "w8a16"
    assert validate(resubmission_conf(asked, {}, Policy(), keep_developer=False), Policy()).accepted() == asked
    changed = validate(
        resubmission_conf(asked, {"profile": "fp8"}, Policy(), keep_developer=False), Policy()
    ).accepted()
    assert (changed.profile, changed.auto_profile, changed.calibrate) == ("fp8", False, None)


@pytest.mark.parametrize(
    "conf",
    [
        {"calibrate": True},
        {"calibration": "mine"},
        {"calibration": "mine", "profile": "w4a16", "calibrate": False},
        {"auto_profile": True, "profile": "fp8"},
    ],
)
def test_fields_that_contradict_the_profile_are_refused(conf):
    assert [error.field for error in validate({"model_repo": "a/b"} | conf, Policy()).errors] == [next(iter(conf))]


@pytest.mark.parametrize(
    ("gpus", "asked", "calibrated"), [(1, None, True), (0, None, False), (0, True, True), (1, False, False)]
)
def test_w4a16_is_calibrated_by_default_where_the_quantizer_has_a_gpu(gpus, asked, calibrated, tiny_llama):
    plan = check(tiny_llama, Settings(quantizer_gpus=gpus), profile="w4a16", calibrate=asked).plan
    arguments = quantizer_arguments(plan.build("model"), "out", "auto")
    assert ("--calibrate" in arguments, plan.submission.calibrate, "--measure" in arguments) == (
        calibrated,
        calibrated,
        True,
    )


@pytest.mark.parametrize("placement", ["dedicated", "shared"])
def test_a_suite_asks_for_calibration_and_gives_a_build_of_its_owners_own(placement, tiny_llama):
    def planned(owner):
        suite = CalibrationSuite(owner=owner, digest="d", uri="s3://b/suites/1/")
        conf = {"profile": "w4a16", "calibration": "mine", "placement": placement}
        return check(tiny_llama, Settings(quantizer_gpus=0), suite=suite, **conf).plan.build("model")

    assert Recipe.of(planned("ann")) == Recipe.of(planned("ann")) != Recipe.of(planned("bob"))
    assert '--suite={"owner":"ann","digest":"d","uri":"s3://b/suites/1/"}' in quantizer_arguments(
        planned("ann"), "", ""
    )


@pytest.mark.parametrize(("profile", "kept"), [("fp8", None), ("auto", "mine"), ("w4a16", "mine")])
def test_a_resubmit_keeps_the_suite_only_for_a_profile_that_can_use_it(profile, kept):
    asked = validate({"model_repo": "a/b", "profile": "w4a16", "calibration": "mine"}, Policy()).accepted()
    conf = resubmission_conf(asked, {"profile": profile}, Policy(), keep_developer=False)
    assert validate(conf, Policy()).accepted().calibration == kept


@pytest.mark.parametrize(
    ("name", "conf", "seen_gb"),
    [
        ("Qwen3-30B-A3B", {"profile": "w4a16"}, 7.8),
        ("Llama 3 8B", {"profile": "w4a16"}, 6.2),
        ("Llama 3 8B", {"profile": "w8a16"}, 2.0),
    ],
)
def test_a_plan_covers_what_an_h200_was_seen_to_hold(name, conf, seen_gb, tmp_path):
    source = save_large_model(tmp_path, name, num_hidden_layers=1)
    assert check(source, Settings(), **conf).plan.build("model").device_bytes > seen_gb * 1e9


def test_a_layer_that_is_too_large_for_the_gpu_is_rounded_with_a_warning(gemma_27b):
    found = check(gemma_27b, Settings(gpu_memory_gib=12), profile="w4a16")
    assert "not_calibrated" in codes(found)
    assert "--calibrate" not in quantizer_arguments(found.plan.build("model"), "out", "auto")
