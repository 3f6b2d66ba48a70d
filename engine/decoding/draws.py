"""The draws that tasks have asked for, from their logits until their tokens are on the host."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from shoal.engine.decoding.tasks import Draw, DrawEach, Hold, Pick, Task
from shoal.engine.sampling.ops import SamplingOps
from shoal.engine.sampling.sampler import Drawing, start_drawing

# A held step costs every stream the host's time, and sitting out costs one task half its speed.
_TASKS_PER_SITTER = 8

Answer = Pick | Exception | list[Pick | Exception]


class Draws:
    def __init__(self, ops: SamplingOps) -> None:
        self.asked: list[tuple[Task, Draw | DrawEach]] = []
        self._ops = ops
        self._unread: list[tuple[Task, Draw | DrawEach]] = []
        self._drawing: Drawing | None = None

    @property
    def unread_tokens(self) -> Tensor | None:
        """Those that are still on the device."""
        return None if self._drawing is None else self._drawing.tokens

    def start(self) -> None:
        """Queue all that are asked for on the device, as one batch."""
        self._unread, self.asked = self.asked, []
        effects: list[Any] = [effect for _, effect in self._unread]
        if DrawEach in map(type, effects):
            effects = [draw for effect in effects for draw in _draws_of(effect)]
        self._drawing = start_drawing(effects, self._ops)

    def plan_ahead(self) -> bool:
        """Give sequences stand-ins for their unread tokens, unless the next step must wait."""
        holds = [effect.sequel for _, effect in self._unread if type(effect.sequel) is Hold]
        num_sitting = holds.count(Hold.IF_CHEAP)
        if Hold.ALWAYS in holds or num_sitting * _TASKS_PER_SITTER > len(self._unread):
            return False
        stand_in = 0
        for _, effect in self._unread:
            if isinstance(sequel := effect.sequel, list):
                stand_in -= 1
                for sequence in sequel:
                    sequence.token_ids.append(stand_in)
                    sequence.num_tentative += 1
            else:
                stand_in -= len(_draws_of(effect))
        return True

    def read(self) -> Iterable[tuple[tuple[Task, Draw | DrawEach], Answer]]:
        """Wait for the unread tokens, if there are any."""
        if (drawing := self._drawing) is None:
            return ()
        unread, self._unread, self._drawing = self._unread, [], None
        picks = iter(drawing.wait())
        answers: list[Answer] = [
            next(picks) if isinstance(effect, Draw) else [next(picks) for _ in effect.draws]
            for _, effect in unread
        ]
        return zip(unread, answers, strict=True)


def _draws_of(effect: Draw | DrawEach) -> list[Draw]:
    return effect.draws if isinstance(effect, DrawEach) else [effect]
