"""Can the platform's engine and GPUs serve this model, in this form?"""

from slipway.checkpoint.family.architectures import OnVllm
from slipway.checkpoint.family.dimensions import text_config
from slipway.checkpoint.reader import Checkpoint
from slipway.checkpoint.weights.quantized import method_of, reorders_groups
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import list_first
from slipway.settings import Settings
from slipway.submission.model import Profile


def check_family(checkpoint: Checkpoint, settings: Settings) -> None:
    """The catalog has only families that the torch engine serves rightly."""
    family, repo = checkpoint.architecture, checkpoint.submitted.name
    if not family or settings.predictor_engine != "vllm":
        return
    if family.on_vllm.is_refused:
        problem = "does not load" if family.on_vllm is OnVllm.DOES_NOT_LOAD else "answers unlike the original"
        message = f"{repo} is a {family.title} model, and that family {problem} on the platform's engine, vLLM."
        remedy = "Submit a family that `slipway architectures` lists as right or untried on vLLM."
        raise SlipwayError(Code.UNSUPPORTED_ARCHITECTURE, message, remedy)
    if missing := [key for key in family.vllm_needs if key not in text_config(checkpoint.config)]:
        message = f"config.json in {repo} lacks {list_first(missing, 6)}, which the platform's engine, vLLM, needs."
        remedy = "Copy that from the config.json of the model that this one was made from."
        raise SlipwayError(Code.INCONSISTENT_REPO, message, remedy)


def check_profile(profile: Profile, checkpoint: Checkpoint, settings: Settings) -> None:
    capability, on_vllm = settings.gpu_compute_capability, settings.predictor_engine == "vllm"
    message = f"The platform's GPUs (compute capability {capability}) cannot serve {profile}."
    is_packed = profile in (Profile.W8A16, Profile.W4A16)
    if profile is Profile.NONE:
        return
    if capability < 7.5:
        instead = "none"
    elif on_vllm and checkpoint.architecture and checkpoint.architecture.quantized_on_vllm.is_refused:
        message, instead = "The platform's engine, vLLM, cannot serve this family quantized.", "none"
    elif on_vllm and is_packed and checkpoint.architecture and checkpoint.architecture.packed_on_vllm.is_refused:
        message, instead = f"The platform's engine, vLLM, cannot serve this family as {profile}.", "fp8 or none"
    elif profile is Profile.W8A8 and checkpoint.has_experts and not on_vllm:
        message, instead = "The platform's engine, transformers, cannot load experts as w8a8.", "fp8 or w8a16"
    elif profile is Profile.W8A8 and capability >= 10:
        instead = "fp8 or w8a16"
    else:
        return
    raise SlipwayError(Code.INVALID_SUBMISSION, message, f"Choose the profile {instead}.", field="profile")


def check_quantized_checkpoint(checkpoint: Checkpoint, settings: Settings) -> None:
    method = method_of(checkpoint.config)
    if settings.predictor_engine == "torch":
        if method not in ("gptq", "awq"):
            return
        problem = "The platform's engine, transformers, cannot load that"
    elif reorders_groups(checkpoint.config):
        problem = "It has desc_act, which the platform's engine, vLLM, cannot load"
    elif settings.gpu_compute_capability < (needed := 8.0 if method == "mxfp4" else 7.5):
        problem = f"That needs GPUs of compute capability {needed}, and the platform's have less"
    else:
        return
    message = f"{checkpoint.submitted.name} is quantized already, with {method}. {problem}."
    raise SlipwayError(Code.UNSUPPORTED_WEIGHTS, message, "Submit the original weights.")
