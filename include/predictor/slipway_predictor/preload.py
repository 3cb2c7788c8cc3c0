"""Imports what takes the predictor seconds to import. The sandbox's node forks its pods from a process that has."""

import gc
import importlib

from slipway_predictor.cli import prepare_for_imports

prepare_for_imports()
for module in (
    "slipway_predictor.startup",
    "slipway_predictor.predictor",
    "slipway_predictor.torch_engine",
    "slipway_predictor.inspection.checks",
    "slipway_predictor.inspection.cli",
    "slipway.hub.remote",
    "slipway.storage.s3",
    # transformers imports these on first use.
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "compressed_tensors",
):
    importlib.import_module(module)
gc.freeze()
