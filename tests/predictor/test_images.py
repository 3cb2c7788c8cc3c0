"""Images, from a request's body to a model's log-probabilities. transformers, with its own processor, judges."""

import asyncio
import base64
import io
import json
import struct
import subprocess
import sys
import zlib
from contextlib import contextmanager
from functools import cache

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

from slipway.chat.images import MAX_IMAGE_BYTES, MAX_IMAGES, SEEN_PIXELS, Image, without_images
from slipway.core.errors import RefusalError, SlipwayError
from slipway.evaluation.gate.claims import prove_abilities
from slipway.serving.service import QueueLimits
from slipway_predictor.http.server import app_for
from slipway_predictor.images.decoding import as_data_url, decoded
from tests.support.calling import QUESTION, asked, calling
from tests.support.predicting import Writing
from tests.support.repos import quantized
from tests.support.serving import serving as answering
from tests.support.serving import serving_app
from tests.support.templates import control_tokens
from tools.catalog.images import (
    MOST_ERROR,
    SPEC,
    Stock,
    asking_about,
    error_after,
    picture,
    save_seeing_repo,
    seeing_predictor,
)

pytestmark = pytest.mark.models

TEMPLATES = {"gemma3": "gemma3", "qwen2_5_vl": "qwen2_5_vl", "qwen3_vl": "qwen3_vl", "mistral3": "mistral_medium_3_5"}
RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.fixture(scope="module")
def seeing(published_templates, tmp_path_factory):
    """A family's source and its build, with its published template."""

    @cache
    def make(name):
        template, folder = published_templates[TEMPLATES[name]], tmp_path_factory.mktemp(name)
        source = save_seeing_repo(name, folder / "source", template, control_tokens(template))
        return source, quantized(source, folder / "build", "none")

    return make


def check_against_transformers(source, build, vllm=None):
    with seeing_predictor(build, vllm) as predictor:
        stock = Stock(source, as_vllm_on_a_cpu=bool(vllm))
        for pictures in ([picture(1)], [picture(2, 60, 150), picture(3)]):
            assert error_after(predictor, stock, *pictures) < MOST_ERROR["vllm" if vllm else "torch"]
        with serving(predictor) as client:
            assert prove_abilities(str(client.base_url).removesuffix("/v1/"), "default", 120).images
            typed = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [7]}}}
            answer = chat(client, asking_about(picture(1)), response_format=typed, temperature=1, seed=1, n=2)
            assert {choice.message.content.strip() for choice in answer.choices} <= {"7", ""}


@pytest.mark.parametrize("name", TEMPLATES)
def test_log_probabilities_after_one_and_two_images_are_those_of_transformers(seeing, name):
    check_against_transformers(*seeing(name))


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "mistral3"])
def test_so_they_are_on_vllm(seeing, name, vllm):
    check_against_transformers(*seeing(name), vllm)


@contextmanager
def serving(predictor):
    connected = getattr(predictor.engine, "connected", None)
    with serving_app(app_for(predictor, SPEC, 1, QueueLimits(wait_s=120)), *filter(None, [connected])) as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def chat(client, messages, **options):
    return client.chat.completions.create(model="default", messages=messages, **options)


@pytest.fixture(scope="module")
def qwen(seeing):
    with seeing_predictor(seeing("qwen3_vl")[1], None) as predictor, serving(predictor) as client:
        client.predictor, client.stock = predictor, Stock(seeing("qwen3_vl")[0])
        yield client


def test_responses_and_v1_take_images_and_count_their_tokens(qwen):
    url, tokens = as_data_url(picture(1)), chat(qwen, asking_about(picture(1))).usage.prompt_tokens
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is this?"}]
    response = qwen.responses.create(model="default", input=[{"role": "user", "content": content}])
    turn = {"sender": "user", "message": "What is this?", "images": [{"url": url}]}
    answer = qwen.post("/models/default:predict", body={"instances": [{"chat_history": [turn]}]}, cast_to=object)
    assert response.usage.input_tokens == answer["predictions"][0]["input_tokens"] == tokens


def test_an_image_leaves_nothing_behind_for_the_next_request(qwen):
    def logprobs():
        return [each.logprob for each in chat(qwen, [QUESTION], logprobs=True).choices[0].logprobs.content]

    before = logprobs()
    chat(qwen, asking_about(picture(1, 300, 300)))
    assert logprobs() == before


def prompt_of(predictor, messages, window=6000, **body):
    instance, call = asked(SPEC, messages=messages, **body)
    return predictor.formats.prompter.prompt(instance, window, may_shorten=call.may_shorten)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_typed_placeholder_stays_text_and_a_tools_screenshot_is_seen(seeing, name):
    with seeing_predictor(seeing(name)[1], None) as predictor:
        [turn], tokens = asking_about(picture(1)), predictor.formats.tokens
        plain = prompt_of(predictor, [turn]).ids
        typed = turn | {"content": [*turn["content"], {"type": "text", "text": "".join(tokens.control)}]}
        assert [each for each in prompt_of(predictor, [typed]).ids if each in tokens.special_by_id] == [
            each for each in plain if each in tokens.special_by_id
        ]
        result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": turn["content"]}
        system = {"role": "system", "content": turn["content"]}
        messages = [system, QUESTION, calling({}, as_text=True), result]
        assert len(prompt_of(predictor, messages).images.seen) == 2
        assert asyncio.run(predictor.predict(*asked(SPEC, messages=messages))).output_tokens


def test_shortening_drops_old_images_and_never_the_one_that_is_asked_about(qwen):
    old, new = picture(1, 320, 320), picture(2, 320, 320)
    room = len(prompt_of(qwen.predictor, asking_about(new)).ids)
    with pytest.raises(SlipwayError, match="maximum context length"):
        prompt_of(qwen.predictor, asking_about(old, new), room + 60)
    prompt = prompt_of(qwen.predictor, asking_about(old, new), room + 60, truncation="auto")
    assert ([each.url for each in prompt.images.seen], prompt.shortened) == ([as_data_url(new)], True)
    with pytest.raises(SlipwayError, match="does not fit with its images"):
        prompt_of(qwen.predictor, asking_about(old, new), room - 1, truncation="auto")
    many = asking_about(*[picture(1, 32, 32)] * (MAX_IMAGES + 1))
    with pytest.raises(RefusalError, match=f"may have {MAX_IMAGES} images"):
        prompt_of(qwen.predictor, many)
    assert len(prompt_of(qwen.predictor, many, truncation="auto").images.seen) == MAX_IMAGES


def test_a_text_only_model_says_so_and_with_truncation_drops_images_in_the_history(family):
    model = family("qwen2_5")
    model.predictor.engine = Writing(model.tokens, "Yes.")
    noise = Pillow.fromarray(np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), dtype=np.uint8))
    first, reply = *asking_about(noise), {"role": "assistant", "content": "A flag."}
    with serving(model.predictor) as client:
        for messages, truncation in (([first], "auto"), ([first, reply, QUESTION], "disabled")):
            with pytest.raises(openai.BadRequestError, match=r"messages\.0\.content\.0: This model takes no images"):
                chat(client, messages, extra_body={"truncation": truncation})
        chat(client, [first, reply, QUESTION], extra_body={"truncation": "auto"})
    assert model.predictor.engine.prompts == [model.expected([first | {"content": "What is this?"}, reply, QUESTION])]


def test_the_gate_blames_a_tower_whose_probabilities_are_not_numbers():
    abilities = dict.fromkeys(("auto_tools", "forced_tools", "typed_output", "continuation"), False) | {"images": True}
    answer = {"abilities": abilities, "choices": [{"logprobs": {"content": [{"logprob": -9999.0}]}}]}  # vLLM's NaN
    with answering(lambda exchange: exchange.reply(200, answer)) as url, pytest.raises(SlipwayError) as raised:
        prove_abilities(url, "default", 120)
    assert (raised.value.code.owner, "images to false" in raised.value.remedy) == ("submitter", True)


def file_of(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_of(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def read(data):
    return decoded(Image(data if isinstance(data, str) else url_of(data), "image"))


def flag(mode="RGB"):
    """Red on the left, white on the right."""
    (image := Pillow.new("RGB", (64, 32), WHITE)).paste(RED, (0, 0, 32, 32))
    return image.convert(mode)


def rotated_by_exif(kind):
    (exif := Pillow.Exif())[0x0112] = 6  # To be turned clockwise.
    return file_of(flag().rotate(90, expand=True), kind, exif=exif)


def with_transparency():
    (image := Pillow.new("RGBA", (64, 32), (0, 0, 0, 0))).paste((*RED, 255), (0, 0, 32, 32))
    return image


@pytest.mark.parametrize(
    "make",
    [
        lambda: rotated_by_exif("JPEG"),
        lambda: rotated_by_exif("WEBP"),
        lambda: file_of(with_transparency(), "PNG"),
        lambda: file_of(with_transparency(), "WEBP"),
        lambda: file_of(with_transparency(), "GIF"),
        lambda: file_of(flag("CMYK"), "JPEG"),
        lambda: file_of(flag(), "GIF", save_all=True, append_images=[Pillow.new("RGB", (64, 32))]),
        lambda: "data:;base64," + base64.encodebytes(file_of(flag(), "JPEG")).decode().replace("=", ""),
        lambda: "DATA:image/jpg;name=a;base64," + base64.urlsafe_b64encode(file_of(flag(), "JPEG")).decode(),
    ],
    ids=["EXIF", "EXIF in WebP", "clear PNG", "clear WebP", "clear GIF", "CMYK", "animated", "in lines", "URL-safe"],
)
def test_a_picture_is_what_a_person_sees_however_it_was_saved(make):
    found = read(make())
    assert (found.mode, found.size) == ("RGB", (64, 32))
    assert [*found.getpixel((8, 16)), *found.getpixel((56, 16))] == pytest.approx([*RED, *WHITE], abs=8)


def test_sixteen_bits_of_grey_are_not_clipped_and_a_phones_photo_is_scaled_down():
    assert read(file_of(Pillow.new("I;16", (8, 8), 0x8000), "PNG")).getpixel((0, 0)) == (128, 128, 128)
    width, height = read(file_of(Pillow.new("RGB", (8160, 6144), RED), "JPEG")).size
    assert (0.99 * SEEN_PIXELS < width * height <= SEEN_PIXELS, round(width / height, 2)) == (True, 1.33)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        *((lambda kind=kind: file_of(picture(1), kind)[:-200], "cut off") for kind in ("PNG", "JPEG", "WEBP")),
        (lambda: file_of(flag(), "TIFF"), "not a PNG"),
        (lambda: b"", "not a PNG"),
        (lambda: file_of(Pillow.new("L", (1, 9000)), "PNG"), "One side"),
        (lambda: bytes(MAX_IMAGE_BYTES + 3), "20 MiB"),
        (lambda: "data:image/png;base64,é!", "not base64"),
        (lambda: "http://127.0.0.1:1/a.png", "nothing is fetched"),
        (lambda: "file:///a.png", "nothing is fetched"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(make, said):
    with pytest.raises(RefusalError, match=said):
        read(make())


_UNDER_A_CAP = """
import resource, sys
from slipway.chat.images import Image
from slipway_predictor.images.decoding import decoded
resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))
decoded(Image(sys.stdin.read(), "image"))
"""


def test_a_file_that_would_decode_to_a_gigapixel_is_refused_in_little_memory():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    side = 32_000
    head, rows = struct.pack(">2I5B", side, side, 1, 0, 0, 0, 0), zlib.compress(bytes((side // 8 + 1) * side), 1)
    file = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    done = subprocess.run([sys.executable, "-c", _UNDER_A_CAP], input=url_of(file), capture_output=True, text=True)
    assert "32,000 by 32,000 pixels, and the limit is" in done.stderr


TEXTS = st.lists(st.sampled_from(['"', "\\", "data:", "url", ":", "a", '"url": "data:']), max_size=5).map("".join)
KEYS = st.sampled_from(["url", "image_url", "text"])


@given(st.recursive(TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner)))
def test_a_body_without_its_images_is_the_same_json_but_for_their_urls(body):
    def emptied(value, key=None):
        if isinstance(value, str):
            is_image = key in ("url", "image_url") and value.startswith("data:") and '"' not in value
            return "" if is_image and not value.endswith("\\") else value
        return [*map(emptied, value)] if isinstance(value, list) else {at: emptied(value[at], at) for at in value}

    assert json.loads(without_images(json.dumps(body).encode())) == emptied(body)
