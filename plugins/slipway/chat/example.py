"""A short model-written conversation, for previews and warm-ups."""

from slipway.chat.formatter import Formatter
from slipway.chat.messages import Chat
from slipway.chat.prompts.rendering import render_prompt
from slipway.chat.protocol import Conversation, Turn

EXAMPLE = Conversation(
    memory="Mara keeps the lighthouse on Gull Rock. She is dry-witted and kind.",
    prompt="A storm has stranded a visitor at the lighthouse.",
    chat_history=(
        Turn(sender="Mara", message="Come in, before the wind takes the door."),
        Turn(sender="Sam", message="Thank you! How long do storms last out here?"),
    ),
    bot_name="Mara",
    user_name="Sam",
)
EXAMPLE_CHAT = Chat.of(EXAMPLE)


def preview_prompt(formatter: Formatter | None) -> str | None:
    """None where it is or may be a native template, which is a stranger's program and never runs in Airflow."""
    return None if formatter is None or formatter.native else str(render_prompt(EXAMPLE_CHAT, formatter))
