"""Takes the model through its layers once, with one layer's weights loaded at a time."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from slipway.core.text import list_first
from slipway.planning.builds.estimates import CALIBRATION_TOKENS, MEASURED_TOKENS
from slipway.planning.builds.layout import Conversion, Layout
from slipway.planning.builds.small_files import as_json, copied_files
from slipway.planning.builds.texts import PROBE, ROW_TOKENS, calibration_texts
from slipway.storage.formats import Measurements
from slipway_modeling.loader import chat_model_class
from slipway_modeling.tokens import Tokens
from slipway_quantizer.converting.floats import Array
from slipway_quantizer.layerwise.layer import Layer, as_tensor
from slipway_quantizer.layerwise.measurer import Measurer
from slipway_quantizer.layerwise.model import HollowModel, VocabularyMatrix, unload
from slipway_quantizer.layerwise.read_ahead import ReadAhead
from slipway_quantizer.layerwise.samples import conversations_of, token_rows
from slipway_quantizer.layerwise.source import Source
from slipway_quantizer.layerwise.stage_files import Packed, StageFiles, module_of
from slipway_quantizer.layerwise.streams import Stream, add_pauses
from slipway_quantizer.progress import Progress

log = logging.getLogger(__name__)


class Run:
    def __init__(self, layout: Layout, source: Source, layers: ReadAhead, files: StageFiles, device: str) -> None:
        self._layout, self._source, self._layers, self._files, self._device = layout, source, layers, files, device
        self._model, self._tokens = _hollow_model(layout, device)
        self._calibration: Stream | None = None
        self._measuring: Measurer | None = None

    @torch.no_grad()
    def go(self, progress: Progress, *, measure: bool) -> Measurements | None:
        family, module = self._layout.checkpoint.architecture, self._model.module
        assert family
        outside = {_stored_name(step): step for step in self._source.stages[0].steps if step.is_run}
        embedding = outside.pop(f"{family.embedding}.weight")
        head = outside.pop(f"{family.head}.weight", embedding)
        self._model.load({name: _tensor(step, self._source.read(step)) for name, step in outside.items()})
        with self._vocabulary(module.get_input_embeddings(), embedding):
            self._begin(measure=measure)
        for number, layer in enumerate(self._model.layers, 1):
            progress.advance(sum(step.source.nbytes for step in self._source.stages[number - 1].steps))
            self._do_layer(number)
            unload(layer)
        if self._calibration:
            self._calibration.close()
        if not self._measuring:
            return None
        with self._vocabulary(module.get_output_embeddings(), head):
            return self._measuring.finish()

    def _vocabulary(self, module: Any, step: Conversion) -> VocabularyMatrix:
        return VocabularyMatrix(module, _tensor(step, self._source.read(step)), self._device)

    def _begin(self, *, measure: bool) -> None:
        """Takes every text up to the first layer."""
        assert self._layout.checkpoint.dimensions
        window = self._layout.checkpoint.dimensions.window
        if self._layout.calibrated:
            own, length = conversations_of(self._layout.suite) if self._layout.suite else (), min(ROW_TOKENS, window)
            rows = token_rows(calibration_texts(), self._tokens, length=length, most=CALIBRATION_TOKENS, own=own)
            log.info("Calibrating on %d tokens", rows.numel())
            self._calibration = Stream(self._model, rows.to(self._device))
        if measure:
            probe = torch.tensor([self._tokens.encode(PROBE)[: min(MEASURED_TOKENS, window)]], device=self._device)
            self._measuring = Measurer(self._model, probe, self._layout.scheme)

    def _do_layer(self, number: int) -> None:
        steps, (source, packed), layer = self._source.stages[number].steps, self._layers.take(), None
        self._model.load({_stored_name(step): _tensor(step, source[step.source.name]) for step in steps if step.is_run})
        quantized = {module_of(step): step for step in steps if step.scales}
        for step in quantized.values():
            del source[step.source.name]
        self._layers.begin(number + 1)
        if self._measuring:
            self._measuring.advance_original()
        if self._layout.scheme:
            matrices = {name: (step, self._model.matrix(f"{name}.weight")) for name, step in quantized.items()}
            layer = Layer(self._layout.scheme, matrices)
            while packed:
                layer.store(*packed.popitem())
            self._calibrate(layer, self._model.layers[number - 1])
            for name in layer.unfinished:
                layer.store(name, self._round(*matrices[name]))
        self._files.write(number, lambda step: source[step.source.name], layer.packed if layer else {})
        if self._measuring:
            self._measuring.advance_build(layer)

    def _round(self, step: Conversion, matrix: Tensor) -> Packed:
        return self._layers.round(step, lambda data: _tensor(step, data).copy_(matrix))

    def _calibrate(self, layer: Layer, module: torch.nn.Module) -> None:
        if self._calibration:
            with layer.calibrating(module, self._calibration.tokens):
                self._calibration.advance()
            if layer.unfinished:
                log.info("Rounding %s, which got no finite input", list_first(layer.unfinished))


def _hollow_model(layout: Layout, device: str) -> tuple[HollowModel, Tokens]:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="slipway-") as temporary:
        folder = Path(temporary)
        config = {key: value for key, value in layout.checkpoint.config.items() if key != "auto_map"}
        for name, data in ({"config.json": as_json(config)} | copied_files(layout)).items():
            (folder / name).write_bytes(data)
        loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        add_pauses(model := HollowModel(chat_model_class(folder), loaded, layout.checkpoint, device))
        return model, Tokens(folder)


def _stored_name(step: Conversion) -> str:
    """Before quantizing."""
    assert step.stored
    return f"{module_of(step)}.weight" if step.scales else step.stored.name


def _tensor(step: Conversion, data: Array) -> Tensor:
    return as_tensor(data, step.source.dtype, step.source.shape)
