"""Tells the platform's faults from the model's, by what torch and vLLM say when they fail."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from slipway.core.errors import REPRODUCE_REMEDY, Code, SlipwayError
from slipway.core.text import shorten

_OUR_FLAGS = re.compile(r"error: (unrecognized arguments|argument --|the following arguments are required)")
_THE_NODE = re.compile(
    r"NVIDIA driver|CUDA driver|driver/library version mismatch|libcuda\.so|No CUDA GPUs|Failed to infer device type"
    r"|no kernel image is available|unsupported toolchain|system not yet initialized|unsupported display driver"
    r"|busy or unavailable|uncorrectable (ECC|NVLink) error|NCCL error|Free memory on device|No space left on device",
    re.IGNORECASE,
)
_THE_IMAGE = re.compile(r"PackageNotFoundError|undefined symbol|operator \w+::\w+ does not exist")

TEMPLATE_REMEDY = "Correct it or chat_template_kwargs, or choose a preset."


def platform_fault(line: str) -> SlipwayError | None:
    """The error, if this line of an exception or a log shows that the model is not at fault."""
    said = shorten(line.strip(), 500)
    if _OUR_FLAGS.search(line):
        remedy = "Build the predictor's image on the version of vLLM that its Dockerfile names."
        return SlipwayError(Code.INTERNAL_ERROR, f"vLLM refused Slipway's options: {said}", remedy, permanent=True)
    if _THE_IMAGE.search(line):
        message, remedy = f"The image's libraries do not work together: {said}", "Build the predictor's image again."
        return SlipwayError(Code.INTERNAL_ERROR, message, remedy, permanent=True)
    if _THE_NODE.search(line):
        # Retried, since the next pod may get another node.
        remedy = "Check the node's GPUs and its driver, which must be R580 or later. Then retry."
        return SlipwayError(Code.CLUSTER_NOT_READY, f"The node cannot run the engine: {said}", remedy)
    return None


@contextmanager
def blamed_on(field: str) -> Iterator[None]:
    """For loading a model."""
    try:
        yield
    except (SlipwayError, ImportError):  # A library that does not import is the image's fault.
        raise
    except Exception as error:
        logging.getLogger(__name__).exception("The model did not start")
        cause = f"{type(error).__name__}: {error}"
        crash = SlipwayError(Code.MODEL_CRASHED, f"The model did not start: {cause}", REPRODUCE_REMEDY, field=field)
        raise platform_fault(cause) or crash from error


@contextmanager
def refusing(attempt: str, remedy: str) -> Iterator[None]:
    """For trying one of a repo's files."""
    try:
        yield
    except (SlipwayError, ImportError, MemoryError):  # The last two are the image's and the pod's fault.
        raise
    except Exception as error:
        said = shorten(" ".join(f"{type(error).__name__}: {error}".split()), 600)
        raise SlipwayError(Code.INCONSISTENT_REPO, f"transformers cannot {attempt}. {said}", remedy) from error
