"""What a `quantization_config` says. It plans the memory, and the tensors have the last word."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from fnmatch import translate
from typing import Any

import torch

from shoal.engine.errors import SetupError
from shoal.worker.formats.grouped import Code, Grouped, ScaleType
from shoal.worker.formats.interface import WeightFormat
from shoal.worker.formats.published.stored import Coded, StoredModule

_EXCLUSIONS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_PREFIXES = (
    *("", "model.", "backbone.", "thinker.", "thinker.model."),
    *("language_model.", "language_model.model.", "model.language_model."),
)
OUTPUT_PROJECTION = "lm_head"


class Scheme(ABC):
    reorders_inputs = False

    def __init__(self, settings: Mapping[str, Any], dtype: torch.dtype) -> None:
        self.settings, self.dtype = settings, dtype
        self._excluded = Modules(name for key in _EXCLUSIONS for name in settings.get(key) or ())

    def format_of(self, module: str) -> WeightFormat | None:
        """None for a linear layer that is in floats. Its name may lack the decoder's prefix."""
        if module in self._excluded or (module == OUTPUT_PROJECTION and not self._covers_head):
            return None
        return self._format_of(module)

    @property
    def _covers_head(self) -> bool:
        return bool(self.settings.get("lm_head"))

    def _grouped(
        self, code: Code, group: int | None, scales: ScaleType = "float16", *, zeros: bool = False
    ) -> Grouped:
        return Grouped(self.dtype, code, group if group and group > 0 else None, scales, zeros)

    @abstractmethod
    def _format_of(self, module: str) -> WeightFormat | None: ...

    @abstractmethod
    def read(self, module: StoredModule) -> Coded: ...


class Modules:
    """A list of modules as configs give it: names, parts of names, globs, and `re:` patterns."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        self._verdicts: dict[str, bool] = {}  # every rank's plan asks again
        for entry in entries:
            if entry.startswith("re:") or "*" in entry:
                pattern = entry[3:] if entry.startswith("re:") else translate(f"*{entry}*")
                self._patterns.append(_compiled(pattern))
            else:
                self._names.add(entry.strip("."))

    def __contains__(self, module: str) -> bool:
        if module not in self._verdicts:
            self._verdicts[module] = self._matches(module)
        return self._verdicts[module]

    def _matches(self, module: str) -> bool:
        for name in (prefix + module for prefix in _PREFIXES):
            words = name.split(".")
            runs = (words[a:b] for b in range(len(words) + 1) for a in range(b))
            if any(".".join(run) in self._names for run in runs):
                return True
            if any(pattern.match(name) for pattern in self._patterns):
                return True
        return False


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern}: {error}") from None


def unreadable(
    variant: str, advice: str = "use the original weights, with --quantization"
) -> SetupError:
    return SetupError(
        f"the checkpoint is quantized with {variant}, which Shoal cannot read; {advice}"
    )
