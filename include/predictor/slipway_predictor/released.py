"""For programs that bring their own engine or `predict`, in the forms that were first released."""

from collections.abc import Callable, Sequence

from fastapi import FastAPI

from slipway.core.protocol import Conversation, Prediction, Score
from slipway.core.stored import Spec
from slipway_predictor.engine import Call, Engine, Job, Outcome
from slipway_predictor.http.bodies import RefusalError
from slipway_predictor.server import app_for


def run_job(engine: Engine, job: Job) -> list[Outcome]:
    """An engine that has only `generate` uses its own parameters, and counts no tokens."""
    return (
        engine.run(job)
        if hasattr(engine, "run")
        else [Outcome(each, 0, "stop") for each in engine.generate(job.prompt)]
    )


def create_app(predict: Callable[[Conversation | str], Prediction], spec: Spec, *, at_once: int, queue: int) -> FastAPI:
    class OnlyPredicts:
        def predict(self, instance: Conversation | str, call: Call) -> Prediction:
            prediction = predict(instance)
            if call.on_text:
                call.on_text(prediction.model_output)
            return prediction

        def score(self, text: str) -> Score:
            raise RefusalError(405, "This predictor does not score texts.")

        def rank(self, conversation: Conversation, replies: Sequence[str]) -> list[float]:
            raise RefusalError(405, "This predictor does not rank replies.")

    return app_for(OnlyPredicts(), spec, at_once=at_once, queue=queue)
