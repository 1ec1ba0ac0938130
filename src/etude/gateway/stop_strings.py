"""Finds the token that completes a stop string, in time linear in the reply."""

from collections.abc import Callable

_UNFINISHED = "\ufffd"  # what a character decodes to until its last byte arrives
_MAX_WINDOW = 32
_MAX_TOKENS_IN_CHARACTER = 4


def cut_at_stop(text: str, stop: tuple[str, ...]) -> str:
    return text[: min((at for string in stop if (at := text.find(string)) >= 0), default=len(text))]


class StopWatcher:
    def __init__(self, stop: tuple[str, ...], decode: Callable[[list[int]], str]) -> None:
        self._stop = stop
        self._longest = max(map(len, stop))
        self._decode = decode
        self._recent_text = ""
        # A token's text depends on its neighbours, so it is decoded behind the last finished ones.
        self._window: list[int] = []
        self._context_tokens = 0
        self._seen_chars = 0

    def tokens_until_stop(self, ids: list[int]) -> int | None:
        """Takes the reply's next ids. If one completes a stop string, counts them up to and with it."""
        for count, token in enumerate(ids, 1):
            self._recent_text = self._recent_text[-self._longest :] + self._new_text(token)
            if any(string in self._recent_text for string in self._stop):
                return count
        return None

    def _new_text(self, token: int) -> str:
        if not self._decode([token, token]):  # twice, as some decoders strip a single leading space
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        finished = text.rstrip(_UNFINISHED)
        new_text = finished[self._seen_chars :]
        if finished == text:
            self._slide(self._window[self._context_tokens :], is_context=True)
        elif len(self._window) > _MAX_WINDOW:  # a run of invalid bytes never finishes
            self._slide(self._window[-_MAX_TOKENS_IN_CHARACTER:], is_context=False)
        else:
            self._seen_chars += len(new_text)
        return new_text

    def _slide(self, window: list[int], is_context: bool) -> None:
        self._window = window
        self._context_tokens = len(window) if is_context else 0
        self._seen_chars = len(self._decode(window).rstrip(_UNFINISHED))
