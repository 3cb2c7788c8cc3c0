"""How a submission's models read and write, and what they can do besides chat. It needs no weights."""

from concurrent.futures import ThreadPoolExecutor

from slipway.chat.protocol import Abilities
from slipway.storage.formats import Spec
from slipway_modeling.tokens import Tokens
from slipway_predictor.grammars.shaper import Shaper
from slipway_predictor.prompter import Prompter
from slipway_predictor.reward import RewardModel

_THREADS = 4


def find_abilities(prompter: Prompter, shaper: Shaper) -> Abilities:
    form, can_constrain = prompter.call_form, shaper.compiler is not None
    return Abilities(
        auto_tools=form is not None,
        tool_format=form.name if form else None,
        forced_tools=can_constrain,
        typed_output=can_constrain,
        continuation=prompter.can_continue,
    )


class Formats:
    """It takes a second or two to make, and holds the processes that run templates and schemas, with their threads."""

    def __init__(self, spec: Spec, tokens: Tokens, reward: RewardModel | None) -> None:
        self.tokens, kwargs = tokens, spec.chat_template_kwargs
        self.prompter = Prompter(tokens, spec.formatter, kwargs)
        self.shaper = Shaper(tokens, self.prompter.call_form)
        self.reward = reward and (reward, Prompter(reward.tokens, spec.reward_formatter or spec.formatter, kwargs))
        self.threads = ThreadPoolExecutor(_THREADS, "prompt")
        self.abilities = find_abilities(self.prompter, self.shaper)
