"""How a submission's models read and write. It depends only on their tokenizers and templates."""

from slipway.storage.formats import Spec
from slipway_modeling.tokens import Tokens
from slipway_predictor.abilities import find_abilities
from slipway_predictor.grammars.shaping import Shaping
from slipway_predictor.prompting import Prompting
from slipway_predictor.reward import RewardModel


class Formats:
    """It takes a second or two to make, and holds the processes that run templates and schemas."""

    def __init__(self, spec: Spec, tokens: Tokens, reward: RewardModel | None) -> None:
        self.tokens, kwargs = tokens, spec.chat_template_kwargs
        self.prompting = Prompting(tokens, spec.formatter, kwargs)
        self.shaping = Shaping(tokens, self.prompting.call_form)
        self.reward = reward and (reward, Prompting(reward.tokens, spec.reward_formatter or spec.formatter, kwargs))
        self.abilities = find_abilities(self.prompting, self.shaping)
