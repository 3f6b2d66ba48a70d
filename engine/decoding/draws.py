"""The draws that tasks have asked for, from their logits until their tokens are on the host."""

from collections.abc import Iterator

from torch import Tensor

from shoal.engine.decoding.tasks import Draw, DrawEach, Hold, Pick, Task
from shoal.engine.sampling.ops import SamplingOps
from shoal.engine.sampling.sampler import Drawing, start_drawing

# A held step costs every stream the host's time, and sitting out costs one task half its speed.
_OTHERS_PER_SITTER = 7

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
        draws: list[Draw] = []
        for _, effect in self._unread:
            if isinstance(effect, Draw):
                draws.append(effect)
            else:
                draws += effect.draws
        self._drawing = start_drawing(draws, self._ops)

    def plan_ahead(self) -> bool:
        """Give sequences stand-ins for their unread tokens, unless the next step must wait."""
        sequels = [effect.sequel for _, effect in self._unread]
        holds = [sequel for sequel in sequels if type(sequel) is Hold]
        num_sitting = holds.count(Hold.IF_CHEAP)
        if Hold.ALWAYS in holds or num_sitting * _OTHERS_PER_SITTER > len(sequels) - num_sitting:
            return False
        stand_in = 0
        for _, effect in self._unread:
            stand_in -= 1 if isinstance(effect, Draw) else len(effect.draws)
            if isinstance(effect.sequel, list):
                for sequence in effect.sequel:
                    sequence.token_ids.append(stand_in)
                    sequence.num_tentative += 1
        return True

    def read(self) -> Iterator[tuple[Task, Answer]]:
        """Wait for the unread tokens, if there are any."""
        if (drawing := self._drawing) is None:
            return
        unread, self._unread, self._drawing = self._unread, [], None
        picks = iter(drawing.wait())
        for task, effect in unread:
            yield (
                task,
                next(picks) if isinstance(effect, Draw) else [next(picks) for _ in effect.draws],
            )
