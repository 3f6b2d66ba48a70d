"""An encoder's first states: the sum of each token's, its type's and its position's vectors."""

import torch
from torch import Tensor

from shoal.engine.pooling.marks import ID_MASK, IN_SECOND_TEXT
from shoal.worker.kernels.operands import Batch, PlainLinear
from shoal.worker.models.slices import Slices
from shoal.worker.models.vocabulary import VocabularySlice
from shoal.worker.pooling.encoders.plan import EncoderPlan


class EncoderEmbeddings:
    def __init__(self, plan: EncoderPlan, slices: Slices, vocabulary: VocabularySlice) -> None:
        config, hidden = plan.config, slices.hidden
        self._vocabulary, self._padding_id = vocabulary, plan.padding_id
        name, shape = f"{slices.prefix}{plan.words}.weight", [vocabulary.size, hidden]
        words = slices.format.for_tables().read(slices.weights, name, shape, vocabulary.tokens)
        # Nothing is multiplied by it, so it stays in rows, which are quickest to look up.
        self._words = PlainLinear(hidden, words.outputs, words.copy_to(slices.kernels.device), None)

        def table(name: str, rows: int) -> Tensor:
            return slices.keep(slices.weights.read(f"{slices.prefix}{name}.weight", [rows, hidden]))

        self._positions = self._types = None
        if plan.positions:
            self._positions = table(plan.positions, config.max_position_embeddings)
        if plan.token_types:
            self._types = table(plan.token_types, config.type_vocab_size)

    def __call__(self, marked_ids: Tensor, texts: Batch) -> Tensor:
        token_ids = marked_ids & ID_MASK
        x = self._vocabulary.embed(token_ids, self._words)
        if self._types is not None:
            types = (marked_ids & IN_SECOND_TEXT).clamp(max=min(len(self._types) - 1, 1))
            x += self._types.index_select(0, types)
        if self._positions is not None:
            x += self._positions.index_select(0, self._position_ids(token_ids, texts))
        return x

    def _position_ids(self, token_ids: Tensor, texts: Batch) -> Tensor:
        if self._padding_id is None:
            return texts.positions
        counted = (token_ids != self._padding_id).long()
        so_far = counted.cumsum(0)
        firsts = torch.arange(len(token_ids), device=token_ids.device) - texts.positions
        return (so_far - (so_far - counted)[firsts]) * counted + self._padding_id
