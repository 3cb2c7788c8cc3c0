"""`slipway chat`: one message, or a chat that keeps its history."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from slipway.chat.protocol import Conversation, Prediction, Turn
from slipway.cli.connection import connect
from slipway.cli.conventions import AsJson, emit, is_address
from slipway.cli.display import err, line, out
from slipway.core.errors import SlipwayError
from slipway.core.text import printable

if TYPE_CHECKING:
    from slipway.cli.local_model import LocalModel
    from slipway.client import Client


def chat(
    submission_id: Annotated[
        str,
        typer.Argument(metavar="ID", help="A submission's id, an endpoint's name, or the address from `try --serve`."),
    ],
    text: Annotated[str | None, typer.Argument(help="What the user says. Without it, the chat is interactive.")] = None,
    bot_name: Annotated[str, typer.Option(help="The character's name, in role-play.")] = "Bot",
    user_name: Annotated[str, typer.Option(help="Your name, in role-play.")] = "User",
    memory: Annotated[str | None, typer.Option(help="The system message, or in role-play who the bot is.")] = None,
    prompt: Annotated[str | None, typer.Option(help="In role-play, how the chat begins.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2, help="Default: the submission's.")] = None,
    candidates: Annotated[bool, typer.Option("--candidates", help="Show every candidate with its score.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say something to a deployed model, or have a whole chat with it.

    An interactive chat streams one candidate. With `--candidates` or `--json` it waits for the best of all.

    Example: `slipway chat smollm2_v1 "What should I cook tonight?"`
    """
    with ExitStack() as stack:
        client: Client | LocalModel
        if is_address(submission_id):
            from slipway.cli.local_model import LocalModel

            client, is_native = LocalModel(), True
        else:
            client = stack.enter_context(connect())
            behind = {each.name: each.submission_id for each in client.endpoints()}
            submission_id = behind.get(submission_id, submission_id)
            submission = client.report(submission_id).submission
            is_native = bool(submission and submission.formatter and submission.formatter.native)
        # Five templates have places for these. A model's own template brings its own system message, if any.
        usual_memory, usual_prompt = (
            ("", "") if is_native else ("A friendly, curious companion.", "They are having a chat.")
        )
        persona = Conversation.model_construct(
            memory=usual_memory if memory is None else memory,
            prompt=usual_prompt if prompt is None else prompt,
            bot_name=bot_name,
            user_name=user_name,
        )
        session = ChatSession(client, submission_id, persona, temperature, candidates=candidates, as_json=as_json)
        if text is None:
            session.interact()
        else:
            session.say(text)


class ChatSession:
    def __init__(
        self,
        client: Client | LocalModel,
        submission_id: str,
        persona: Conversation,
        temperature: float | None,
        *,
        candidates: bool,
        as_json: bool,
    ) -> None:
        self._client, self._id, self._so_far = client, submission_id, persona
        self._temperature, self._candidates, self._as_json = temperature, candidates, as_json

    def interact(self) -> None:
        """At a terminal, a message that fails or is interrupted is left out of the history, and the chat goes on."""
        if not sys.stdin.isatty():
            for text in filter(None, map(str.strip, sys.stdin)):
                self.say(text, stream=True)
            return
        import readline  # noqa: F401  # Gives `input` line editing.

        err.print(f"Chatting with {printable(self._id)}. Ctrl-D ends it.")
        while True:
            try:
                text = input("> ").strip()
            except (EOFError, KeyboardInterrupt):
                err.print()
                return
            try:
                if text:
                    self.say(text, stream=True)
            except (SlipwayError, KeyboardInterrupt) as error:
                err.print(f"\n{printable(str(error))}".rstrip())

    def say(self, text: str, *, stream: bool = False) -> None:
        asked = _with_turn(self._so_far, self._so_far.user_name, printable(text))
        prediction = self._stream(asked) if stream and not (self._candidates or self._as_json) else self._whole(asked)
        for warning in prediction.warnings:
            err.print(f"warning: {warning}")
        sender = "bot" if asked.user_name != "bot" else asked.bot_name
        self._so_far = _with_turn(asked, sender, prediction.model_output.strip())

    def _whole(self, asked: Conversation) -> Prediction:
        prediction = self._client.chat(self._id, asked, temperature=self._temperature)
        emit(prediction, self._as_json, lambda _: out.print(printable(prediction.model_output.strip())))
        for candidate in prediction.candidates if self._candidates and not self._as_json else ():
            line(f"{candidate.score:8.2f}", candidate.text)
        return prediction

    def _stream(self, asked: Conversation) -> Prediction:
        has_begun = False

        def show(text: str) -> None:
            nonlocal has_begun
            if text := text if has_begun else text.lstrip():
                has_begun = True
                print(printable(text), end="", flush=True)

        prediction = self._client.stream_chat(self._id, asked, show, temperature=self._temperature)
        print(flush=True)
        return prediction


def _with_turn(conversation: Conversation, sender: str, message: str) -> Conversation:
    return conversation.model_copy(
        update={"chat_history": (*conversation.chat_history, Turn(sender=sender, message=message))}
    )
