"""Reads a command line of settings, in Shoal's spellings and in vLLM's.

typer declares Shoal's flags and writes their help. It cannot read vLLM's lists or dotted names.
"""

import difflib
import os
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from shoal.cluster.config.layer import Layer
from shoal.cluster.config.vllm.names import SPELLINGS, bare, find_flag

_FLAG = re.compile(r"-(?![\d.]*$)")  # a negative number is a value
_JOINED_LEVEL = re.compile(r"-O(?=\w)")
_LIKE_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_KEYS = "api-key"
_REPEATABLE = (_KEYS, "served-model-name")


class SettingsLine:
    """`own` tells, for each of Shoal's flags, whether it is a switch. `keys` are the config's."""

    def __init__(self, args: Sequence[str], own: Mapping[str, bool], keys: Collection[str]) -> None:
        self.layer = Layer()
        self.notes: list[str] = []
        self._keys = keys
        self._is_switch = {name: not flag.takes for name, (flag, _) in SPELLINGS.items()}
        self._is_switch |= {bare(name): is_switch for name, is_switch in own.items()}
        self._lists: list[tuple[str, list[str]]] = []
        self._words = deque(args)
        self._follows_key = False  # then a stray word may be a key too, and is never quoted
        models: dict[str, str] = {}
        while self._words:
            word = self._words.popleft()
            if word == "--":
                models |= {rest: self._shown(rest) for rest in self._words}
                break
            if _FLAG.match(word):
                self._read_flag(word)
            else:
                models[word] = self._shown(word)
        for word, shown in models.items():
            if self.layer.values.setdefault("model", word) != word:
                self.layer.faults.append(f"{shown}: unexpected, since the model is already given")
        file = self.layer.values.pop("config", None)
        self.config = None if file is None else Path(file)

    def finish(self, *, model_is_elsewhere: bool) -> Layer:
        """A list takes every word up to the next flag, so the model may be its last."""
        long = [(name, words) for name, words in self._lists if len(words) > 1]
        if "model" not in self.layer.values:
            if model_is_elsewhere:  # a name that anyone can guess must not become a key
                long = [(name, words) for name, words in long if name == _KEYS]
            likely = [words for _, words in long if _is_like_model(words[-1])]
            if len(likely) != 1 and not model_is_elsewhere:
                likely = [words for _, words in long]
            if len(likely) == 1:
                self.layer.values["model"] = likely[0].pop()
            elif long and model_is_elsewhere:
                self.layer.faults.append(
                    "--api-key: its last word could be a key or the MODEL; put the model first, "
                    "or repeat the flag for each key"
                )
        by_name: dict[str, list[str]] = {}
        for name, words in self._lists:
            by_name[name] = [*(by_name.get(name, ()) if name in _REPEATABLE else ()), *words]
        for name, words in by_name.items():
            self.layer.add(name, words, f"--{name}", self._keys)
        if "model" in self.layer.values:
            self.layer.origins[("model",)] = "--model"
        return self.layer

    def _read_flag(self, word: str) -> None:
        written, equals, value = _JOINED_LEVEL.sub("-O=", word, count=1).partition("=")
        start, dot, path = written.partition(".")
        name = self._full_name(start)
        flag = find_flag(name or "")
        if name is None or (dot and not (flag and flag.takes_json)):
            self._values()
            why = "it takes no dotted name" if name else self._why_unknown(start)
            self.layer.faults.append(f"{self._shown(start)}: {why}")
            return
        self._follows_key = name == _KEYS
        origin = start if bare(start) == name else f"--{name}"
        if not (equals or self._is_switch[name]):
            if not self._words or self._is_known_flag(self._words[0]):
                self.layer.faults.append(f"{origin}: it needs a value")
                return
            value = self._words.popleft()
        if flag and flag.takes_several:
            self._lists.append((name, [value, *([] if equals else self._values())]))
        else:
            is_bare = self._is_switch[name] and not equals
            self.layer.add(name + dot + path, True if is_bare else value, origin, self._keys)

    def _shown(self, word: str) -> str:
        is_long_flag = re.fullmatch(r"--[a-z]+([-_][a-z0-9]+)*", word)
        return "a word after --api-key" if self._follows_key and not is_long_flag else word[:64]

    def _full_name(self, written: str) -> str | None:
        """As in vLLM, a long flag may be cut short while it is the only one that starts so."""
        if (name := bare(written)) in self._is_switch:
            return name
        longer = [full for full in self._is_switch if full.startswith(name)]
        return longer[0] if len(longer) == 1 and written.startswith("--") else None

    def _is_known_flag(self, word: str) -> bool:
        return word.startswith("-") and bare(re.split("[=.]", word)[0]) in self._is_switch

    def _values(self) -> list[str]:
        values = []
        while self._words and not _FLAG.match(self._words[0]):
            values.append(self._words.popleft())
        return values

    def _why_unknown(self, written: str) -> str:
        name = bare(written)[:64]
        if (key := name.replace("-", "_")) in self._keys:
            return f"it has no flag; set {key} in the --config file, or SHOAL_{key.upper()}"
        close = difflib.get_close_matches(name, self._is_switch, n=1, cutoff=0.8)
        return "Shoal has no such flag" + (f"; did you mean --{close[0]}?" if close else "")


def _is_like_model(word: str) -> bool:
    return bool(_LIKE_HUB_NAME.fullmatch(word)) or word.startswith("/") or os.path.isdir(word)
