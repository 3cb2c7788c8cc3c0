"""The command lines of the pods' programs. Pods and `slipway try` share them."""

from slipway.planning.plan import SMALL_BATCH, BuildPlan, Plan, Size
from slipway.planning.sizing import gpu_counts, size_service
from slipway.planning.template_check import TemplateCheck
from slipway.settings import Settings
from slipway.submission.model import Kind


def source_options(build: BuildPlan) -> list[str]:
    """With the repo's name, these give the quantizer and the inspector the build's recipe."""
    base = [f"--base-repo={build.base_repo}", f"--base-revision={build.base_commit}"] if build.base_repo else []
    towers = ["--skip-towers"] if build.skips_towers else []
    return [f"--revision={build.commit}", f"--profile={build.profile}", *base, *towers]


def submission_checks(plan: Plan, kind: Kind, settings: Settings) -> list[str]:
    """The inspector's options for what depends on the submission, and so must be tried on a shared build too."""
    is_base = kind == "model" and plan.has_adapter
    template = None if is_base else TemplateCheck.of(plan.submission, kind, images=plan.takes_images)
    options = [f"--native={template.as_argument()}"] if template else []
    if kind == "model" and settings.predictor_engine == "vllm":
        window, gpus = plan.submission.generation_params.window, max(size_service(plan, settings).gpus, 1)
        options += [f"--vllm-window={window}", f"--vllm-gpus={gpus}"]
        options += [f"--vllm-plan-for={count}" for count in gpu_counts(plan, settings)]
    return options


def inspector_options(plan: Plan, kind: Kind, settings: Settings) -> list[str]:
    return [*source_options(plan.build(kind)), *submission_checks(plan, kind, settings)]


def quantizer_arguments(build: BuildPlan, destination: str, device: str) -> list[str]:
    options = {"--calibrate": build.calibration, "--measure": build.measured, "--unmerged": build.adapter_format}
    flags = [flag for flag, is_on in options.items() if is_on]
    if suite := build.calibration_suite:
        flags.append(f"--suite={suite.model_dump_json()}")
    return [build.repo, destination, *source_options(build), f"--device={device}", *flags]


def predictor_arguments(spec: str, size: Size, device: str, scratch: str, settings: Settings) -> list[str]:
    batch = size.batch or SMALL_BATCH
    options = {
        "engine": settings.predictor_engine,
        "device": device,
        "gpus": max(size.gpus, 1),
        "batch": batch.sequences,
        "batch-tokens": batch.tokens,
        "max-wait-s": settings.predictor_max_wait_s,
        "queue": settings.predictor_queue,
        "concurrency": settings.concurrency,
        "scratch": scratch,
    }
    return [spec, *(f"--{option}={value}" for option, value in options.items())]
