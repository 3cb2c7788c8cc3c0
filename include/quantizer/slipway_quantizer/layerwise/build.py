"""A build that is made one layer at a time. Downloading, reading, running the model and writing all overlap."""

from contextlib import closing

from slipway.planning.builds.layout import Layout
from slipway.storage.formats import Measurements
from slipway.storage.store import Store
from slipway_quantizer.converting.device import choose
from slipway_quantizer.journal import Journal
from slipway_quantizer.layerwise.read_ahead import ReadAhead
from slipway_quantizer.layerwise.source import Source
from slipway_quantizer.layerwise.stage_files import StageFiles
from slipway_quantizer.progress import Progress
from slipway_quantizer.shards import Shard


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
    with closing(Source(layout)) as source, closing(StageFiles(shards, store, journal, source)) as files:
        files.write(0, source.read, {})
        device = choose(device)
        with closing(ReadAhead(layout, source, files, device)) as layers:
            from slipway_quantizer.layerwise.run import Run  # It takes seconds, for torch and transformers.

            measurements = Run(layout, source, layers, files, device).go(progress, measure=measure)
        files.finish()
    return measurements
