"""Imports what takes the pods' programs seconds to import. The node forks its pods from a process that has."""

import gc
import importlib

# By name, since only this process may load torch, and the import rules go by package.
importlib.import_module("slipway_predictor.cli").prepare_for_imports()
for module in (
    "slipway_predictor.startup",
    "slipway_predictor.predictor",
    "slipway_predictor.engines.torch_engine",
    "slipway_predictor.inspection.checks",
    "slipway_predictor.inspection.cli",
    "slipway_quantizer.cli",
    "slipway_quantizer.layerwise.run",
    "slipway.hub.hub_repo",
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
gc.enable()
