"""Images in a request: their limits, and how large a body may be because of them."""

import re
from typing import NamedTuple

from slipway.core.errors import RefusalError

MAX_REQUEST_BYTES = 1 << 20
"""Without its images."""
MAX_BODY_BYTES = 48 << 20
MAX_IMAGES = 32
MAX_IMAGE_BYTES = 20 << 20
MAX_PIXELS = 64_000_000
"""A phone's largest usual photo has 50 million."""
MAX_ASPECT = 200
"""Some processors stretch the short side, and would fill the memory."""
SEEN_PIXELS = 2048 * 2048
"""A larger image is scaled down to this. A service is sized for it."""
PROCESSED_PIXELS = SEEN_PIXELS * 5 // 4
"""Processors round each side up to whole patches."""
SAMPLE_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAG0lEQVR42mP8z8DAwMjAwMDEAAWjDGTG"
    "KMAPAKw6AUBrBqXFAAAAAElFTkSuQmCC"
)
"""A white square in the corner of a black one."""
_DATA_URL = b'"data:'
_KEY_OF_AN_IMAGE = re.compile(rb'"(image_)?url"\s{0,8}:\s{0,8}\Z')
_LONGEST_KEY = 32


class Image(NamedTuple):
    url: str
    """As it was sent. Only a model that looks at it checks it."""
    field: str
    """Where it stands in the request."""


def check_arriving(body: bytes | bytearray, added: int) -> None:
    """For a body of which `added` more bytes have just come. One without images is refused without its rest."""
    is_just_over = len(body) - added <= MAX_REQUEST_BYTES < len(body)
    if len(body) > MAX_BODY_BYTES or (is_just_over and _DATA_URL not in body):
        raise too_large()


def without_images(body: bytes | bytearray) -> bytes | bytearray:
    """The same JSON with each image's URL emptied. Parsed, other text can take many times its size."""
    kept, place = bytearray(), 0
    while (start := body.find(_DATA_URL, place)) >= 0 and (end := body.find(b'"', start + 1)) >= 0:
        is_image = body[end - 1] != ord("\\") and _KEY_OF_AN_IMAGE.search(body[max(0, start - _LONGEST_KEY) : start])
        if len(kept) + (until := start + 1 if is_image else end) - place > MAX_REQUEST_BYTES:
            raise too_large()
        kept += body[place:until]
        place = end
    if len(kept) + len(body) - place > MAX_REQUEST_BYTES:
        raise too_large()
    return kept + body[place:] if place else body


def too_large() -> RefusalError:
    limits = f"{MAX_REQUEST_BYTES:,} bytes, or {MAX_BODY_BYTES >> 20} MiB with its images"
    return RefusalError(413, f"A request may have {limits}. Send less of the history.")
