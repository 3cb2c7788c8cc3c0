"""Takes the model through its layers once, and writes each layer before it loads the next."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

import torch
import transformers

from slipway.core.text import list_first
from slipway.planning.builds.layout import Conversion, Layout
from slipway.planning.builds.small_files import as_json, copied_files
from slipway.planning.builds.stages import CALIBRATION_TOKENS, HELD_OUT_TOKENS, plan_stages
from slipway.planning.builds.texts import PROBE, calibration_texts, held_out_texts
from slipway.storage.formats import Measurements
from slipway.storage.store import Store
from slipway_modeling.loading import chat_model_class
from slipway_modeling.tokens import Tokens
from slipway_quantizer.converting.device import Device, choose
from slipway_quantizer.journal import Journal
from slipway_quantizer.layerwise.layer import MIN_TOKENS, Layer
from slipway_quantizer.layerwise.measuring import Measuring
from slipway_quantizer.layerwise.model import HollowModel, unload
from slipway_quantizer.layerwise.packing import as_tensor
from slipway_quantizer.layerwise.samples import token_rows
from slipway_quantizer.layerwise.source import Source
from slipway_quantizer.layerwise.stage_files import module_of, read_finished, write_shard
from slipway_quantizer.layerwise.streams import InPlaceOfLinear, Stream, add_pauses, in_16_bits
from slipway_quantizer.progress import Progress
from slipway_quantizer.shards import Shard

log = logging.getLogger(__name__)

_ROW_TOKENS = 512


def build_by_layer(
    layout: Layout,
    shards: list[Shard],
    store: Store,
    journal: Journal,
    progress: Progress,
    *,
    device: str,
    measure: bool,
) -> Measurements | None:
    transformers.logging.disable_progress_bar()
    with torch.no_grad(), closing(_Run(layout, shards, store, journal, choose(device))) as run:
        return run.go(progress, measure=measure)


class _Run:
    def __init__(self, layout: Layout, shards: list[Shard], store: Store, journal: Journal, device: str) -> None:
        self._layout, self._shards, self._store, self._journal, self._device = layout, shards, store, journal, device
        self._stages = plan_stages(layout)
        self._source = Source(layout.checkpoint, self._stages)
        largest = max((step.source.nbytes for stage in self._stages for step in stage.steps if step.scales), default=0)
        self._rounding = Device(device, layout.scheme, largest) if layout.scheme else None
        self._calibration: Stream | None = None
        self._measuring: Measuring | None = None

    def close(self) -> None:
        self._source.close()

    def go(self, progress: Progress, *, measure: bool) -> Measurements | None:
        outside = self._source.read(0)
        self._write(0, outside, None)
        model = self._begin(outside, measure=measure)
        if not measure:
            outside.clear()  # Only measuring needs the head.
        for number, module in enumerate(model.layers, 1):
            progress.advance(sum(step.source.nbytes for step in self._stages[number - 1].steps))
            self._do_layer(model, number)
            unload(module)
        if self._calibration:
            self._calibration.close()
        if not self._measuring:
            return None
        model.load(_tensors(self._stages[0].steps, outside))
        if self._layout.checkpoint.dimensions and self._layout.checkpoint.dimensions.tied:
            model.module.get_output_embeddings().weight = model.module.get_input_embeddings().weight
        return self._measuring.finish()

    def _begin(self, outside: Mapping[str, memoryview], *, measure: bool) -> HollowModel:
        """Takes every text up to the first layer."""
        checkpoint = self._layout.checkpoint
        assert checkpoint.architecture
        assert checkpoint.dimensions
        with tempfile.TemporaryDirectory(prefix="slipway-") as temporary:
            folder = Path(temporary)
            config = {key: value for key, value in checkpoint.config.items() if key != "auto_map"}
            for name, data in ({"config.json": as_json(config)} | copied_files(self._layout)).items():
                (folder / name).write_bytes(data)
            tokens = Tokens(folder)
            loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model = HollowModel(chat_model_class(folder), loaded, checkpoint, self._device)
        add_pauses(model)
        head = f"{checkpoint.architecture.head}.weight"
        model.load({name: each for name, each in _tensors(self._stages[0].steps, outside).items() if name != head})
        length = min(_ROW_TOKENS, checkpoint.dimensions.window)
        if self._layout.calibrated:
            rows = token_rows(calibration_texts(), tokens, length=length, most=CALIBRATION_TOKENS)
            log.info("Calibrating on %d tokens", rows.numel())
            self._calibration = Stream(model, rows.to(self._device))
        if measure:
            rows = token_rows(held_out_texts(), tokens, length=length, most=HELD_OUT_TOKENS).to(self._device)
            probe = torch.tensor([tokens.encode(PROBE)[:length]], device=self._device)
            self._measuring = Measuring(model, rows if self._layout.scheme else None, probe)
        unload(model.module.get_input_embeddings())
        return model

    def _do_layer(self, model: HollowModel, number: int) -> None:
        steps, source, layer = self._stages[number].steps, self._source.read(number), None
        # Quantizing changes the model's tensors in place, and those in 32 bits would share the source's memory.
        model.load(
            {name: each.clone() if each.itemsize == 4 else each for name, each in _tensors(steps, source).items()}
        )
        if self._measuring:
            self._measuring.advance_original()
        if self._layout.scheme:
            quantized = {module_of(step): step for step in steps if step.scales}
            matrices = {name: (step, model.matrix(f"{name}.weight")) for name, step in quantized.items()}
            layer = Layer(self._layout.scheme, matrices)
            self._quantize(layer, number, {name: source[step.source.name] for name, step in quantized.items()})
        if self._measuring:
            self._measuring.advance_build(layer)
        self._write(number, source, layer)

    def _quantize(self, layer: Layer, number: int, source: Mapping[str, memoryview]) -> None:
        for shard in self._shards_of(number):
            for name, packed in read_finished(shard, self._store, self._journal):
                layer.store(name, packed)
        if self._calibration:
            with in_16_bits(self._device), InPlaceOfLinear(layer.calibrating_linear):
                self._calibration.advance()
            if layer.unfinished:
                log.info("Rounding %s, which saw fewer than %d tokens", list_first(layer.unfinished), MIN_TOKENS)
        assert self._rounding
        for name in layer.unfinished:
            layer.round(name, source[name], self._rounding)

    def _write(self, number: int, source: Mapping[str, memoryview], layer: Layer | None) -> None:
        for shard in self._shards_of(number):
            if shard.name not in self._journal.receipts:
                self._journal.record(write_shard(shard, source, layer, self._store))

    def _shards_of(self, number: int) -> list[Shard]:
        return [shard for shard in self._shards if shard.source == str(number)]


def _tensors(steps: Iterable[Conversion], source: Mapping[str, memoryview]) -> dict[str, torch.Tensor]:
    """By their stored names, before quantizing."""
    return {
        f"{module_of(step)}.weight" if step.scales else step.stored.name: as_tensor(
            source[step.source.name], step.source.dtype, step.source.shape
        )
        for step in steps
        if step.stored and step.is_run
    }
