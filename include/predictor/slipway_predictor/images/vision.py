"""A model's own processor, which says what tokens an image takes, and makes the tensors that its tower reads."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache

from slipway.chat.images import MAX_IMAGES, PROCESSED_PIXELS, Image
from slipway.core.text import shorten
from slipway_modeling.processor import load_processor
from slipway_predictor.images.decoding import Picture, as_data_url, decoded, refused

_THREADS = 2
"""Each may hold the largest image twice over."""
_KEPT_BYTES = 256 << 20
_FOR_EACH_TOKEN = ("token_type_ids", "mm_token_type_ids")


class Seen(NamedTuple):
    url: str
    """Of the picture as the model gets it."""
    text: str
    """What the processor writes in place of its placeholder."""


class Vision:
    def __init__(self, folder: Path) -> None:
        """Raises whatever transformers does if it cannot load the processor."""
        self._processor, self._lock = load_processor(folder), threading.Lock()
        self.placeholder = str(self._processor.image_token)
        self.threads = ThreadPoolExecutor(_THREADS, "images")
        """Apart from those for text, which a crowd of photos would otherwise hold up."""
        # An agent sends its earlier screenshots again with every turn.
        self._seen = LRUCache[bytes, Seen](_KEPT_BYTES, getsizeof=lambda seen: len(seen.url) + len(seen.text))

    @property
    def vllm_options(self) -> dict[str, Any]:
        """vLLM sets memory aside for the largest image that the processor would let through."""
        size = getattr(self._processor.image_processor, "size", None)
        is_unbounded = (getattr(size, "longest_edge", None) or 0) > PROCESSED_PIXELS  # Qwen's counts pixels there.
        return {
            "limit-mm-per-prompt": {"image": MAX_IMAGES, "video": 0, "audio": 0},
            "mm-processor-kwargs": {"max_pixels": PROCESSED_PIXELS} if is_unbounded else {},
        }

    def see(self, image: Image) -> Seen:
        key = hashlib.sha256(image.url.encode(errors="replace")).digest()
        with self._lock:
            if seen := self._seen.get(key):
                return seen
        picture = decoded(image)
        try:
            [ids] = self._process([picture])["input_ids"]
        except (ValueError, ArithmeticError) as error:
            raise refused(image, f"This model's processor refuses the image: {shorten(str(error), 200)}") from None
        seen = Seen(as_data_url(picture), self._processor.tokenizer.backend_tokenizer.decode(ids.tolist(), False))
        with self._lock:
            self._seen[key] = seen
        return seen

    def tensors(self, images: Sequence[Seen], prompt: list[int]) -> dict[str, Any]:
        """What transformers' model takes beside the prompt's ids."""
        found = dict(self._process([decoded(Image(each.url, "")) for each in images]))
        ids, _ = found.pop("input_ids")[0].tolist(), found.pop("attention_mask", None)
        for name in found.keys() & _FOR_EACH_TOKEN:
            kinds = {token: kind for token, kind in zip(ids, found[name][0].tolist(), strict=True) if kind}
            found[name] = torch.tensor([[kinds.get(token, 0) for token in prompt]])
        return found

    def _process(self, pictures: list[Picture]) -> Any:
        """It never gets a user's text, in which it would take a typed placeholder for a real one."""
        text = self.placeholder * len(pictures)
        return self._processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
