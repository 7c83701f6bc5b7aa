"""Turns a reply's tokens into text as they come, and ends it at a stop string.

The pieces add up to what the tokenizer would decode from all the tokens at once, without the special ones. Text waits
while a later token could still change it:

- the first bytes of a character;
- what could be the start of a stop string;
- a run of SentencePiece's byte tokens, since one invalid byte turns the whole run into U+FFFD.
"""

import codecs
from collections.abc import Sequence

from lahar.text._tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], after: Sequence[int] = ()) -> None:
        """`after` is a prompt that the text continues. Without one, the text begins as a message does."""
        self.stopped = False
        """Whether a stop string was met. Neither it nor anything after it is given out."""
        self._tokenizer, self._stop = tokenizer, tuple(filter(None, stop))
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""
        self._run: list[bytes] = []
        self._stop_bytes = tuple(string.encode(errors="replace") for string in self._stop)

        ending = [token for token in after[-8:] if token not in tokenizer.special_tokens]
        self._is_first = all(token in tokenizer.special_tokens for token in after)
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, ending)))  # A prompt of tokens may end in mid-character.
        if ending and tokenizer.is_fallback_byte(ending[-1]):
            self._run = [bytes([byte]) for byte in self._utf8.getstate()[0]]
            self._utf8.reset()

    def add(self, token: int) -> str:
        """Returns the text that is now certain: whole characters, and no part of a stop string."""
        tokenizer = self._tokenizer
        if self.stopped or token in tokenizer.special_tokens or token >= tokenizer.size:
            return ""
        data, self._is_first = tokenizer.token_bytes(token, first=self._is_first), False
        if not tokenizer.is_fallback_byte(token):
            return self._release(self._end_run() + self._utf8.decode(data))
        self._run.append(data)
        return self._release(self._end_run()) if self._run_ends_in_a_stop_string() else ""

    def flush(self) -> str:
        """Returns the text that was still waiting when the reply ended."""
        if self.stopped:
            return ""
        text = self._release(self._end_run() + self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _end_run(self) -> str:
        run, self._run = self._run, []
        return _decode_run(run)

    def _run_ends_in_a_stop_string(self) -> bool:
        """A newline is a byte token to Llama 2, and a stop at one should not have to wait for the run's end."""
        if not self._stop:
            return False
        recent = self._held.encode() + b"".join(self._run[-max(map(len, self._stop_bytes)) :])
        return recent.endswith(self._stop_bytes) and (self._held + _decode_run(self._run)).endswith(self._stop)

    def _release(self, new: str) -> str:
        """Returns the text before the first stop string, or else all but the longest ending that could begin one."""
        if not self._stop:
            return new
        text = self._held + new
        if found := [start for string in self._stop if (start := text.find(string)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = 0
        while not any(string.startswith(text[certain:]) for string in self._stop):
            certain += 1
        self._held = text[certain:]
        return text[:certain]


def _decode_run(run: Sequence[bytes]) -> str:
    try:
        return b"".join(run).decode()
    except UnicodeDecodeError:
        return "\ufffd" * len(run)
