"""Makes a predictor for each submission, over the one engine and reward model."""

import shutil
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from weakref import WeakKeyDictionary

from slipway.checkpoint.chat_template import no_chat_template
from slipway.storage.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Spec
from slipway_modeling.tokens import Tokens
from slipway_predictor.blame import TEMPLATE_REMEDY, blamed_on, refusing
from slipway_predictor.engines.engine import SharedEngine
from slipway_predictor.files import Fetched, Files
from slipway_predictor.formats import Formats
from slipway_predictor.predictor import Predictor
from slipway_predictor.reward import RewardModel


class Loading:
    def __init__(self, model: Fetched, engine: SharedEngine, reward: RewardModel | None, files: Files) -> None:
        self._model, self._engine, self._reward, self._files = model, engine, reward, files
        self._formats = WeakKeyDictionary[Formats, object]()
        """With what each was made from. Submissions that have the same share it."""

    def load(self, spec: Spec, held: ExitStack) -> Predictor:
        adapter = self._fetch(spec.adapter_uri, held) if spec.adapter_uri else None
        folder, manifest = adapter or self._model
        small_files = {each for each in manifest.files if each.name not in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
        made_from = small_files, spec.formatter, spec.reward_formatter, spec.chat_template_kwargs
        alike = (each for each, theirs in self._formats.copy().items() if theirs == made_from)
        formats = next(alike, None) or self._new_formats(spec, folder)
        self._formats[formats] = made_from
        with blamed_on("model_repo"):
            engine = self._engine.for_member(spec.name, formats.tokens, folder if adapter else None)
        return Predictor(spec, formats, held.enter_context(closing(engine)))

    def _new_formats(self, spec: Spec, folder: Path) -> Formats:
        with refusing("use the tokenizer or the chat template", TEMPLATE_REMEDY):
            if not (tokens := Tokens(folder, spec.formatter)).chat_template and spec.formatter.native:
                raise no_chat_template("The model")
            return Formats(spec, tokens, self._reward and self._reward.reading(spec.reward_formatter or spec.formatter))

    def _fetch(self, uri: str, held: ExitStack) -> Fetched:
        name = f"adapter-{uuid.uuid4().hex}"
        held.callback(shutil.rmtree, self._files.scratch / name, ignore_errors=True)
        return held.enter_context(self._files.build(uri, "adapter", name))
