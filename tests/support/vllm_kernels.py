"""Runs under vLLM's own Python. It makes builds' layers as if on a GPU, and prints the kernels that vLLM chooses."""

import json
import sys

import torch
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

registry._run_in_subprocess = lambda function: function()
_custom_ops.cutlass_scaled_mm_supports_fp8 = lambda capability: (
    capability >= 89
)  # It asks code that only CUDA's build has.


def pretend(capability):
    platform = type(current_platform)
    platform._enum = PlatformEnum.CUDA if capability else PlatformEnum.CPU
    known = DeviceCapability(*divmod(capability, 10)) if capability else None
    platform.get_device_capability = classmethod(lambda *_, **__: known)
    platform.supports_fp8 = classmethod(lambda _: capability >= 89)


def kernels_of(folder, gpus, capability):
    pretend(0)
    config = EngineArgs(
        folder, max_model_len=128, skip_tokenizer_init=True, enforce_eager=True, language_model_only=True
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, backend="gloo")
            parallel_state.initialize_model_parallel()
        parallel_state.get_tp_group().world_size = config.parallel_config.tensor_parallel_size = gpus
        pretend(capability)
        with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            model = initialize_model(config)
    found = set()
    for module in model.modules():
        if experts := getattr(getattr(module, "quant_method", None), "experts_cls", None):
            found.add(experts.__name__)
        if scheme := getattr(module, "scheme", None):
            found |= {name for part in vars(scheme).values() if (name := type(part).__name__).endswith("Kernel")}
    return sorted(found)


for case in json.loads(sys.argv[1]):
    try:
        answer = kernels_of(*case)
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    print("kernels:", json.dumps(answer), flush=True)
