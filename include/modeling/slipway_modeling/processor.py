"""Loads the part of a multimodal model's processor that is for images."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

_USED = ("image_processor", "tokenizer")
_PIXTRAL = "transformers.models.pixtral"


def load_processor(folder: Path) -> Any:
    """The family's own. Its parts for video and sound need libraries that the torch engine does without."""
    model_type = json.loads((folder / "config.json").read_bytes())["model_type"]
    if model_type not in PROCESSOR_MAPPING_NAMES:
        raise ValueError(f"transformers has no processor for {model_type}")
    whole = _stock_class(PROCESSOR_MAPPING_NAMES[model_type])

    class ForImages(whole):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, argument_name: str, argument: object) -> None:
            if argument_name in _USED:
                super().check_argument_for_proper_class(argument_name, argument)

    ForImages.__name__ = whole.__name__  # transformers picks the tokenizer's class by it.
    unused = {name: False for name in whole.get_attributes() if name not in _USED}  # It would load what is None.
    return ForImages.from_pretrained(folder, trust_remote_code=False, **unused)


def _stock_class(name: str) -> Any:
    if name != "PixtralProcessor" or transformers.utils.is_torchvision_available():
        return getattr(transformers, name)
    # Mistral's imports one function from the module that needs torchvision. The one for Pillow has it too.
    for_pillow = importlib.import_module(f"{_PIXTRAL}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{_PIXTRAL}.image_processing_pixtral", for_pillow)
    return importlib.import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
