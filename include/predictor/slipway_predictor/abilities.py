"""Finds out what a model can do, from its template and its tokenizer. It needs no weights."""

from slipway.chat.abilities import Abilities
from slipway_predictor.grammars.shaping import Shaping
from slipway_predictor.prompting import Prompting


def find_abilities(prompting: Prompting, shaping: Shaping) -> Abilities:
    form, can_constrain = prompting.call_form, shaping.compiler is not None
    return Abilities(
        auto_tools=form is not None,
        tool_format=form.name if form else None,
        forced_tools=can_constrain,
        typed_output=can_constrain,
        continuation=prompting.can_continue,
    )
