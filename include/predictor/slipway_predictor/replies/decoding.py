"""Decodes what a model writes, a token at a time, into the text that decoding all of it at once would give."""

from slipway.chat.prompts.pieces import MarkedText
from slipway_modeling.tokens import Tokens


class Decoding:
    """Special tokens are marked as a template's, so that they can be told from text that only spells one."""

    def __init__(self, tokens: Tokens, *, continuing: bool) -> None:
        """`continuing`: it goes on from a prompt's last word, so a space at its start is kept."""
        self._tokens, self._continuing = tokens, continuing
        self._unsettled_ids: list[int] = []
        self.settled = MarkedText()
        """No later token can change this."""
        self.written = MarkedText()
        """With an end that may still change: half of a character, or a run of byte tokens."""

    def add(self, token: int) -> None:
        if special := self._tokens.special_by_id.get(token):
            self.written += MarkedText.from_template(special)
            self._settle()
            return
        self._unsettled_ids.append(token)
        end = self._tokens.decode(self._unsettled_ids, continuing=self._continuing)
        self.written = self.settled + MarkedText.from_user(end)
        if not (end.endswith("\ufffd") or self._tokens.continues_bytes(token)):
            self._settle()

    def _settle(self) -> None:
        self.settled, self._unsettled_ids, self._continuing = self.written, [], True
