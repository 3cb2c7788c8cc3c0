"""Conversations to send: model-written lines, shuffled so that no cache can help."""

import random
from collections.abc import Iterator

from slipway.chat.images import MAX_REQUEST_BYTES
from slipway.chat.protocol import Conversation, Turn

# English has about four characters a token. More is sent, so that the window is full after the predictor's cut.
_CHARS_PER_TOKEN = 6
_MAX_CHARS = MAX_REQUEST_BYTES * 2 // 3  # The rest is JSON's own.
_BOTS = {
    "Mara": "keeps a lighthouse on a northern island, and answers with dry humour",
    "Idris": "runs a night market stall, and knows every rumour in the city",
    "Wren": "repairs old airships, and talks quickly when she is excited",
    "Tobias": "is a retired detective who cannot leave a puzzle alone",
    "Yuki": "guides travellers over a mountain pass, and stays calm in any weather",
    "Osric": "is a court librarian with strong opinions about dragons",
}
_USERS = ("Sam", "Alex", "Noor", "Kit", "Jo")
_SCENES = (
    "Rain has closed the road, and the two of them share a table until morning.",
    "A parcel with no name on it has just been left at the door.",
    "The festival starts in an hour, and nothing is ready.",
    "They meet again after three years, in the last place either expected.",
)
_REMARKS = (
    "I did not expect to find anyone here so late.",
    "The last time I came this way, the bridge was still standing.",
    "*pours two cups of tea and slides one across*",
    "My sister always said that I ask too many questions.",
    "There was a light on the water a moment ago, I am sure of it.",
    "That is a longer story than we have candles for.",
    "*laughs, then looks toward the window*",
    "I kept the map, although half of it has washed away.",
    "People in the village tell it rather differently.",
    "We could wait, but waiting has never been my talent.",
    "It cost me eleven coins and most of my dignity.",
    "You would have liked the place before the fire.",
)
_QUESTIONS = (
    "What would you do in my place?",
    "How did you come to live here?",
    "Can you tell me what happened that night?",
    "Where do you think we should look first?",
    "What is the strangest thing you have ever seen?",
    "Why does nobody talk about it?",
)


def conversations(input_tokens: int, seed: int) -> Iterator[Conversation]:
    rng = random.Random(seed)
    while True:
        bot, user = rng.choice(list(_BOTS)), rng.choice(_USERS)
        # Built from its end, so that the user always has the last word.
        turns = [Turn(sender=user, message=f"{rng.choice(_REMARKS)} {rng.choice(_QUESTIONS)}")]
        length = 0
        while length < min(input_tokens * _CHARS_PER_TOKEN, _MAX_CHARS):
            message = " ".join(rng.sample(_REMARKS, rng.randint(1, 3)))
            turns.append(Turn(sender=bot if len(turns) % 2 else user, message=message))
            length += len(message)
        yield Conversation(
            memory=f"At {rng.randint(20, 79)}, {bot} {_BOTS[bot]}.",
            prompt=rng.choice(_SCENES),
            chat_history=tuple(reversed(turns)),
            bot_name=bot,
            user_name=user,
        )
