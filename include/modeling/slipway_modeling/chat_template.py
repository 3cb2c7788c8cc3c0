"""Runs a repo's chat template, which is a stranger's program, in a process that is bounded in time and memory."""

from collections.abc import Mapping

from slipway.bounded_process import BoundedProcess, ProcessEndedError
from slipway.chat.prompts.template_calls import Messages, Options, TemplateRefusedError
from slipway.core.errors import Code, SlipwayError
from slipway_modeling import template_process


class TemplateOverLimitError(Exception):
    pass


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, object]) -> None:
        self._source, self._variables = source, variables
        self._process = BoundedProcess(template_process.__file__)

    def __call__(self, messages: Messages, options: Options) -> str:
        request = {**self._variables, **options, "chat_template": self._source, "conversations": [messages]}
        try:
            answer: dict[str, str] = self._process.ask(request)
        except ProcessEndedError as ended:
            if not ended.ran_too_long:
                message = f"The chat template's process ended with code {ended.code}."
                raise SlipwayError(Code.INTERNAL_ERROR, message, "Retry.") from None
            answer = {"over": f"ran for more than {template_process.MAX_CPU_S} s"}
        if "refused" in answer:
            raise TemplateRefusedError(answer["refused"])
        if "over" in answer:
            raise TemplateOverLimitError(f"the chat template {answer['over']}")
        return answer["text"]
