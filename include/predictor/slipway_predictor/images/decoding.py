"""Turns a `data:` URL into the picture that a person would see, or says why not. Limits are checked first."""

import base64
import io
import math
from urllib.parse import unquote_to_bytes

from PIL import Image as Pillow
from PIL import ImageOps, UnidentifiedImageError

from slipway.chat.images import MAX_ASPECT, MAX_IMAGE_BYTES, MAX_PIXELS, SEEN_PIXELS, Image
from slipway.core.errors import RefusalError
from slipway.core.text import shorten

Picture = Pillow.Image
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LONGEST_HEAD = 256
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
Pillow.MAX_IMAGE_PIXELS = 2**62  # Its own check would come before ours, and does not name the size.


def refused(image: Image, problem: str, code: str = "invalid_image") -> RefusalError:
    return RefusalError(400, f"{image.field}: {problem}", field=image.field, openai_code=code)


def decoded(image: Image) -> Picture:
    """Upright, in RGB on white, and of at most `SEEN_PIXELS`. Of an animation, it is the first frame."""
    file = io.BytesIO(_file_of(image))
    try:
        picture = Pillow.open(file, formats=_FORMATS)
        _check_size(image, *picture.size)
        if picture.format == "GIF":
            _check_size(image, *picture.tile[0][1][2:])  # type: ignore[index]  # A frame may outgrow its canvas.
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return _smaller(_on_white(picture))
    except UnidentifiedImageError:
        raise refused(image, "The file is not a PNG, JPEG, WebP or GIF. Convert it to one of those.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise refused(image, f"The image is damaged or cut off ({shorten(str(error))}). Send it again.") from None


def as_data_url(picture: Picture) -> str:
    """Without loss, and without what the file said about itself."""
    picture.save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return f"data:image/png;base64,{base64.b64encode(file.getbuffer()).decode()}"


def _file_of(image: Image) -> bytes:
    head, comma, _ = image.url[:_LONGEST_HEAD].partition(",")
    if not (comma and head.lower().startswith("data:") and head.lower().endswith(";base64")):
        problem = "Only a data: URL is taken, and nothing is fetched. Send the file as data:image/png;base64,…"
        raise refused(image, problem, "invalid_image_url")
    try:
        text = image.url[len(head) + 1 :].encode("ascii")
        text = (unquote_to_bytes(text) if b"%" in text else text).translate(_FROM_URL_SAFE, b" \t\r\n=")
        if (size := len(text) * 3 // 4) > MAX_IMAGE_BYTES:
            problem = f"The image has {size:,} bytes, and the limit is {MAX_IMAGE_BYTES >> 20} MiB. Send a smaller one."
            raise refused(image, problem, "image_too_large")
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise refused(image, "What follows the comma is not base64, or is cut off. Encode the file again.") from None


def _check_size(image: Image, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        problem = f"The image has {width:,} by {height:,} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
        raise refused(image, problem, "image_too_large")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise refused(image, f"One side of the image is over {MAX_ASPECT} times the other. Crop it.")


def _on_white(picture: Picture) -> Picture:
    if picture.mode.startswith("I"):  # Converting 16 bits would clip them.
        picture = picture.point(lambda value: value / 256).convert("L")
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    (white := Pillow.new("RGB", picture.size, "white")).paste(picture, mask=picture)
    return white


def _smaller(picture: Picture) -> Picture:
    if (scale := math.sqrt(SEEN_PIXELS / (picture.width * picture.height))) >= 1:
        return picture
    return picture.resize((int(picture.width * scale), int(picture.height * scale)), Pillow.Resampling.BICUBIC)
