"""The base of every model."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """An immutable value. Unknown keys are ignored, so that a reader can open what a newer writer added to."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False, defer_build=True)
