"""Tiny models that can see. A predictor's log-probabilities after images are compared with transformers' own."""

import asyncio
import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image as Pillow

from slipway.chat.formatter import NATIVE, preset
from slipway.checkpoint.family.architectures import ARCHITECTURES, OnVllm
from slipway.core.text import shorten
from slipway.hub.repo import FolderRepo
from slipway.planning.plan import Batch
from slipway.storage.formats import Spec
from slipway.storage.store import FolderStore
from slipway.submission.generation import GenerationParams
from slipway.submission.model import Profile
from slipway_modeling.loader import chat_model_class
from slipway_modeling.processor import load_processor
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.engines.vllm_engine import VllmEngine
from slipway_predictor.formats import Formats, load_vision
from slipway_predictor.http.openai.chat import ChatRequest
from slipway_predictor.images.decoding import Picture, as_data_url
from slipway_predictor.predictor import Predictor
from slipway_predictor.reply import Reply
from slipway_quantizer.build import build
from tools.catalog.tiny import Json, random_model, save_repo, tiny_config
from tools.catalog.variants import with_text


class Seeing(NamedTuple):
    """What a family's publisher would write."""

    written: str
    """What its template writes for an image."""
    tokens: dict[str, tuple[str, str]]
    """By its text, each token's name in the tokenizer and its key in the config. Either may be empty."""
    processor: tuple[str, Json]
    image_processor: tuple[str, Json]
    vision: Json = {}  # noqa: RUF012
    config: Json = {}  # noqa: RUF012
    rope: Json = {}  # noqa: RUF012
    """Without Qwen's sections, which transformers assumes, vLLM gives an image's tokens the positions of text."""


def _qwen(processor: str, patch: int, sections: list[int], **vision: Any) -> Seeing:
    tokens = {
        "<|vision_start|>": ("", "vision_start_token_id"),
        "<|vision_end|>": ("", "vision_end_token_id"),
        "<|image_pad|>": ("", "image_token_id"),
        "<|video_pad|>": ("", "video_token_id"),
    }
    sizes = {"patch_size": patch, "size": {"shortest_edge": 56 * 56, "longest_edge": 4096 * 4096}}
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    rope = {"mrope_section": sections} | ({"mrope_interleaved": True} if processor.startswith("Qwen3") else {})
    for_images = ("Qwen2VLImageProcessor", sizes)
    return Seeing(written, tokens, (processor, {}), for_images, vision | {"patch_size": patch}, rope=rope)


_SQUARE = {"height": 56, "width": 56}
SEEING = {
    "gemma3": Seeing(
        "<start_of_image>",
        {
            "<start_of_image>": ("boi_token", "boi_token_index"),
            "<end_of_image>": ("eoi_token", "eoi_token_index"),
            "<image_soft_token>": ("image_token", "image_token_index"),
        },
        ("Gemma3Processor", {"image_seq_length": 4}),
        ("Gemma3ImageProcessor", {"size": _SQUARE}),
        {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        {"mm_tokens_per_image": 4},
    ),
    "llava": Seeing(
        "<image>",
        {"<image>": ("image_token", "image_token_index")},
        (
            "LlavaProcessor",
            {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        ),
        ("CLIPImageProcessor", {"size": {"shortest_edge": 56}, "crop_size": _SQUARE}),
        {"image_size": 56, "patch_size": 14, "num_hidden_layers": 2},
    ),
    "mistral3": Seeing(
        "[IMG]",
        {"[IMG]": ("", "image_token_index"), "[IMG_BREAK]": ("", ""), "[IMG_END]": ("", "")},
        ("PixtralProcessor", {"patch_size": 14, "spatial_merge_size": 2}),
        ("PixtralImageProcessor", {"size": {"longest_edge": 168}, "patch_size": 14}),
        {"image_size": 168, "patch_size": 14},
    ),
    "qwen2_vl": _qwen("Qwen2VLProcessor", 14, [16, 24, 24], hidden_size=256),
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor", 14, [16, 24, 24], fullatt_block_indexes=[0]),
    "qwen3_vl": _qwen("Qwen3VLProcessor", 16, [24, 20, 20], deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen("Qwen3VLProcessor", 16, [11, 11, 10]),
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SPEC = Spec(
    service="chat",
    model_uri="tiny",
    formatter=preset(NATIVE),
    generation_params=GenerationParams(
        max_input_tokens=6000, max_output_tokens=4, temperature=0, best_of=2, stopping_words=()
    ),
    images=True,
)
MOST_ERROR = {"torch": 0.001, "vllm": 0.02, "vllm in 16 bits": 0.15}
"""As a share of how far other images take the log-probabilities. vLLM scales them with another library."""
_CPU = torch.device("cpu")


def save_seeing_repo(model_type: str, folder: Path, template: str = "", special: tuple[str, ...] = ()) -> Path:
    """`special`: the template's control tokens."""
    seeing, config = SEEING[model_type], tiny_config(model_type)
    texts = list(dict.fromkeys([*seeing.tokens, *special]))
    first = 3 + 256  # After those of `save_repo`.
    config |= seeing.config | {key: first + texts.index(text) for text, (_, key) in seeing.tokens.items() if key}
    config["vision_config"] |= seeing.vision
    config["text_config"]["rope_parameters"] |= seeing.rope
    sliding = {"sliding_window": 512} if config["text_config"].get("sliding_window") else {}
    model = random_model(
        ARCHITECTURES[model_type].class_name, with_text(config, max_position_embeddings=8192, **sliding)
    )
    _weigh_images(model)
    save_repo(model.bfloat16(), folder)
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    tokenizer.add_tokens(texts, special_tokens=True)
    if model_type == "gemma3":  # Its images stand between blank lines, which vLLM joins to those of the template.
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.save_pretrained(folder)
    named = {name: text for text, (name, _) in seeing.tokens.items() if name}
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder, pad_token="<pad>", extra_special_tokens=named)
    tokenizer.chat_template = template or _TEMPLATE.replace("IMAGE", seeing.written)
    tokenizer.save_pretrained(folder)
    (processor, options), (for_images, sizes) = seeing.processor, seeing.image_processor
    getattr(transformers, f"{for_images}Pil")(**sizes).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": processor} | options))
    return folder


def _weigh_images(model: Any) -> None:
    """In a random model, an image would change less than rounding does. So it is made to outweigh the text."""
    for name, parameter in model.named_parameters():
        if re.search(r"mm_input_projection|(merger\.(mlp\.2|linear_fc2)|projector\.linear_2)\.weight", name):
            parameter.mul_(16)
        elif re.search(r"language_model.*(v_proj|o_proj|out_proj)\.weight|patch_(embed|conv).*weight", name):
            parameter.mul_(4)


def picture(seed: int, width: int = 120, height: int = 90) -> Picture:
    """Patches of colour that run into each other, so that it matters little which library scales it."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Pillow.fromarray(colours).resize((width, height), Pillow.Resampling.BILINEAR)


def asking_about(*pictures: Picture, for_transformers: bool = False) -> list[Json]:
    """Each in a turn of its own."""
    turns: list[Json] = []
    for each in pictures:
        part: Json = {"type": "image", "image": each}
        part = part if for_transformers else {"type": "image_url", "image_url": {"url": as_data_url(each)}}
        turns += [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]
        turns += [{"role": "assistant", "content": [{"type": "text", "text": "A flag."}]}]
    return turns[:-1]


class Stock:
    """transformers' model, with its own processor and template."""

    def __init__(self, folder: Path, *, as_vllm_on_a_cpu: bool = False) -> None:
        """There, vLLM lacks the attention by which each of a Gemma image's tokens sees the later ones too."""
        self._is_causal = as_vllm_on_a_cpu
        self._processor = load_processor(folder)
        self.model = chat_model_class(folder).from_pretrained(folder, dtype=torch.float32)

    def inputs(self, messages: list[Json]) -> Any:
        options = {"add_generation_prompt": True, "return_dict": True}
        options |= {"enable_thinking": False} if "enable_thinking" in self._processor.chat_template else {}
        return self._processor.apply_chat_template(messages, tokenize=True, return_tensors="pt", **options)

    def logprobs(self, messages: list[Json], reply: list[int]) -> torch.Tensor:
        """Of every token, before each of the reply's: [len(reply), V]."""
        start = (inputs := self.inputs(messages))["input_ids"].shape[1]
        if self._is_causal:
            inputs.pop("token_type_ids", None)
        generated = self.model.generate(
            **inputs,
            max_new_tokens=len(reply),
            do_sample=False,
            prefix_allowed_tokens_fn=lambda _, ids: [reply[len(ids) - start]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(generated.logits).log_softmax(1)


@contextmanager
def _computing_in(dtype: str, vllm: Path) -> Iterator[None]:
    """Its own choice of 16 bits would hide a small error."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}"):
        (program := Path(folder, "vllm")).write_text(f'#!/bin/sh\nexec {shlex.quote(str(vllm))} "$@" --dtype={dtype}\n')
        program.chmod(0o755)
        yield


@contextmanager
def seeing_predictor(folder: Path, vllm: Path | None, dtype: str = "float32") -> Iterator[Predictor]:
    """On that vLLM, or else on the torch engine."""
    tokens, params = Tokens(folder, SPEC.formatter), SPEC.generation_params
    vision = load_vision(folder, tokens, SPEC.chat_template_kwargs)
    engine: TorchEngine | VllmEngine
    if not vllm:
        engine = TorchEngine(folder, params, _CPU)
    else:
        with _computing_in(dtype, vllm):
            engine = VllmEngine(folder, tokens, params, _CPU, gpus=1, batch=Batch(sequences=4), vision=vision)
    with closing(engine):
        yield Predictor(SPEC, Formats(SPEC, tokens, None, vision), engine)


def error_after(predictor: Predictor, stock: Stock, *pictures: Picture) -> float:
    """See `MOST_ERROR`. It raises unless the prompt has as many tokens as transformers' has."""
    body = {"model": "chat", "messages": asking_about(*pictures), "logprobs": True, "top_logprobs": 20}
    [ask] = ChatRequest.model_validate(body | {"ignore_eos": True}).asks(SPEC)

    async def predict() -> Any:
        async with predictor.engine.connected():  # type: ignore[attr-defined]
            return await predictor.predict(*ask)

    # An answer spells its tokens, and several may be spelt alike.
    with mock.patch.object(Reply, "add", autospec=True, side_effect=Reply.add) as added:
        answer, own = asyncio.run(predict()), asking_about(*pictures, for_transformers=True)
    if answer.input_tokens != (count := stock.inputs(own)["input_ids"].shape[1]):
        raise ValueError(f"the prompt has {answer.input_tokens} tokens, and transformers' has {count}")
    _, reply, scores = zip(*(call.args for call in added.call_args_list), strict=True)
    others = asking_about(*(picture(99, *each.size) for each in pictures), for_transformers=True)
    expected, other = (stock.logprobs(messages, list(reply)) for messages in (own, others))
    found = [(step, token, value) for step, scored in enumerate(scores) for token, value in scored.top]
    error = sum(abs(value - expected[step, token]) for step, token, value in found)
    return float(error / sum(abs(other[step, token] - expected[step, token]) for step, token, _ in found))


def judge_images(model_type: str, vllm: str) -> tuple[Json, str]:
    """What the family's entry gains, and a note."""
    errors: dict[str, float] = {}
    notes = []
    with tempfile.TemporaryDirectory() as scratch:
        source, built = save_seeing_repo(model_type, Path(scratch, "source")), Path(scratch, "build")
        build(FolderRepo(str(source)), FolderStore(built), Profile.NONE, device="cpu")
        for engine in MOST_ERROR:
            if "vllm" in errors:  # Some kernels have only 16 bits.
                break
            program, dtype = None if engine == "torch" else Path(vllm), "bfloat16" if "16" in engine else "float32"
            try:
                with seeing_predictor(built, program, dtype) as predictor:
                    asked = ([picture(1)], [picture(2, 60, 150), picture(3)])
                    stock = Stock(source, as_vllm_on_a_cpu=bool(program))
                    errors[engine] = max(error_after(predictor, stock, *each) for each in asked)
                notes.append(f"{engine} {errors[engine]:.3f}")
            except Exception as error:
                notes.append(f"{engine}: {shorten(' '.join(str(error).split()), 200)}")
    is_right = {engine: error < MOST_ERROR[engine] for engine, error in errors.items()}
    on_vllm = {True: OnVllm.RIGHT, False: OnVllm.WRONG, None: OnVllm.UNTRIED}[
        is_right.get("vllm", is_right.get("vllm in 16 bits"))
    ]
    return {"images_on_torch": is_right.get("torch", False), "images_on_vllm": on_vllm.value}, "; ".join(notes)
