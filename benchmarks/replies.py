"""The gate on real models, with sound sampling and with sampling that breaks them."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.measuring import show
from slipway.chat.formatter import preset
from slipway.chat.protocol import predict_url
from slipway.evaluation.gate.check import run_gate
from slipway.planning.workload import Workload
from slipway.serving.service import QueueLimits
from slipway.settings import GateSettings
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.http.server import app_for
from tests.support.cases import real_model
from tests.support.predicting import predictor_with
from tests.support.repos import quantized
from tests.support.serving import serving_app

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
WORKLOAD = Workload(input_tokens=128, output_tokens=64)
# Fewer requests than a run's gate sends, so chance has more room to fail a sound setting.
GATE = GateSettings(concurrency=1, stress_min_requests=5, stress_max_requests=5)
PLAIN = {"top_k": 0, "best_of": 1, "stopping_words": (), "max_input_tokens": 128, "max_output_tokens": 64}
ROLE_PLAY = {"formatter": "pygmalion", "stopping_words": ("\n",)}
SOUND = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.1},
    {"temperature": 0.2, "top_p": 0.9},
    {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 1},
    {"temperature": 1, "top_k": 50},
    {"temperature": 1, "top_k": 64, "top_p": 0.95},
    {"temperature": 1, "top_p": 0.95, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"temperature": 1.1, "top_p": 0.95},
    {"temperature": 1.5, "min_p": 0.1},
    ROLE_PLAY | {"temperature": 1, "top_k": 40, "best_of": 8},
    ROLE_PLAY | {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.15},
    ROLE_PLAY | {"temperature": 1},
    ROLE_PLAY | {"temperature": 1.2, "min_p": 0.05, "repetition_penalty": 1.05},
    ROLE_PLAY | {"temperature": 1.25, "top_k": 100, "top_p": 0.95},
    ROLE_PLAY | {"temperature": 1.3, "top_k": 40, "frequency_penalty": 0.7, "presence_penalty": 0.7},
    ROLE_PLAY | {"temperature": 1.4, "min_p": 0.02},
    ROLE_PLAY | {"temperature": 2, "min_p": 0.1},
]
BROKEN = [
    {"temperature": 2},
    {"temperature": 2, "top_p": 0.9},
    {"temperature": 1.6},
    {"temperature": 0, "frequency_penalty": -2},
]


def gate_each(name, scratch):
    torch.set_num_threads(1)
    build = quantized(real_model(name), scratch / name.replace("/", "-"), "w8a16")
    engine, verdicts = TorchEngine(build, GenerationParams(**PLAIN | {"best_of": 8}), torch.device("cpu")), []
    for setting in (*SOUND, *BROKEN):
        formatter = preset(setting["formatter"]) if "formatter" in setting else preset("native")
        spec = Spec(service="chat", model_uri="m", formatter=formatter, generation_params=PLAIN | setting)
        predictor = predictor_with(spec, Tokens(build, formatter), engine, None)
        with serving_app(app_for(predictor, spec, 1, QueueLimits(places=1))) as url:
            verdicts.append(run_gate(predict_url(url, "chat"), WORKLOAD, 600, GATE, None, is_warm=True))
    return [(stress.reply_loss, fault and fault.message, stress.sample_replies[0]) for stress, fault in verdicts]


def measure(scratch):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for name, found in zip(MODELS, pool.map(gate_each, MODELS, [scratch] * 2), strict=True):
            for setting, (loss, fault, reply) in zip((*SOUND, *BROKEN), found, strict=True):
                print(f"  {loss:5.2f} {'refused' if fault else 'passed '} {setting} {reply[:60]!r}")
            sound, broken = found[: len(SOUND)], found[len(SOUND) :]
            highest = f"highest loss {max(loss for loss, *_ in sound):.2f}"
            show(f"{name}: sound ones that pass", sum(not each[1] for each in sound), highest, at_least=len(SOUND))
            show(f"{name}: broken ones refused", sum(bool(each[1]) for each in broken), at_least=len(BROKEN))
