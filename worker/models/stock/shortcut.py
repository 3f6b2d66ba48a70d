"""Runs just the end of a stock model's `forward`, which may scale, cap or ban logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from shoal.worker.models.stock.attention import AttentionCall


@dataclass(slots=True)
class _Skippable:
    forward: Callable[..., Any]
    first_output: Any = None
    is_skipped: bool = False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.is_skipped:
            return self.first_output
        output = self.forward(*arguments, **options)
        if self.first_output is None:
            self.first_output = output
        return output


class Trunk:
    """The modules that hold all of a model's attention. Only the outermost that is called matters.

    While it is skipped it gives an old output, which the output projection does not read.
    """

    def __init__(self, model: nn.Module, calls: Sequence[AttentionCall]) -> None:
        self._parts = []
        for name, module in model.named_modules():
            if all(call.module.startswith(f"{name}.") for call in calls):
                self._parts.append(_Skippable(module.forward))
                module.forward = self._parts[-1]

    @contextmanager
    def skipped(self) -> Iterator[None]:
        self._skip(True)
        try:
            yield
        finally:
            self._skip(False)

    def _skip(self, is_skipped: bool) -> None:
        for part in self._parts:
            part.is_skipped = is_skipped
