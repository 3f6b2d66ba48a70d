"""Splits what a model thinks from what it answers, the same way however the text is cut up."""

from typing import Literal

from shoal.engine.text.chat_prompt import Markers


def split_before_marker(text: str, marker: str) -> tuple[str, str]:
    """Split off the end that may yet become `marker`, with the whitespace before it."""
    longest = min(len(marker) - 1, len(text))
    overlap = next((n for n in range(longest, 0, -1) if text.endswith(marker[:n])), 0)
    safe = text[: len(text) - overlap].rstrip()
    return safe, text[len(safe) :]


class ReasoningSplitter:
    """Only a reply that starts with the opener has reasoning, unless the prompt wrote that."""

    def __init__(self, markers: Markers, *, opened: bool) -> None:
        self._markers = markers
        self._state: Literal["start", "thinking", "answer"] = "thinking" if opened else "start"
        self._after_marker = opened  # whitespace there belongs to neither part
        self._held = ""

    def feed(self, text: str, *, final: bool) -> tuple[str, str]:
        """Return the new reasoning and the new answer."""
        opener, closer = self._markers
        text, self._held = self._held + text, ""
        if self._state == "start":
            start = text.lstrip()
            if start.startswith(opener):
                text, self._state, self._after_marker = start[len(opener) :], "thinking", True
            elif opener.startswith(start) and not final:
                self._held = text
                return "", ""
            else:
                self._state = "answer"
        reasoning = ""
        if self._state == "thinking":
            reasoning, closed, text = self._trimmed(text).partition(closer)
            if not closed:
                if not final:
                    reasoning, self._held = split_before_marker(reasoning, closer)
                return reasoning, ""
            self._state, self._after_marker = "answer", True
        return reasoning.rstrip(), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        return text
