"""A loaded stock model, and the proof that paging does not change its answers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shoal.engine.errors import SetupError
from shoal.engine.plan import Capacity
from shoal.worker.formats.kv import KvFormat, LeastScales
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Batch
from shoal.worker.models.cache_layout import CacheLayout
from shoal.worker.models.interface import DeviceStep, StepImages, TwoStageModel
from shoal.worker.models.likeness import row_errors
from shoal.worker.models.stock import internals
from shoal.worker.models.stock.attention import (
    PAGED,
    AttentionCall,
    PagedLayer,
    PagedPass,
    attending,
)
from shoal.worker.models.stock.layers import pick_rows
from shoal.worker.models.stock.shortcut import Trunk

_PROBE_BLOCK = 16
_PROBE_STEPS = ((range(4), range(2)), (range(4, 7), range(2, 8)), (range(7, 8), range(8, 9)))
_TOLERANCE = {torch.float32: 0.003, torch.float16: 0.1, torch.bfloat16: 0.2}


class StockDecoder(TwoStageModel):
    runs_foreign_code = True

    def __init__(
        self,
        module: PreTrainedModel,
        calls: Sequence[AttentionCall],
        layout: CacheLayout,
        kernels: Kernels,
        coarsest: torch.dtype,
        kv_format: KvFormat,
        least_scales: Sequence[LeastScales],
    ) -> None:
        self._kv_format, self._least_scales = kv_format, least_scales
        self._tolerance = _TOLERANCE[coarsest]
        self._module, self._calls, self._layout, self._kernels = module, calls, layout, kernels
        self._layers: list[PagedLayer] = []
        for call in calls:  # transformers' own attention, which `verify` runs, goes by this
            if hasattr(attention := module.get_submodule(call.module), "num_key_value_groups"):
                vars(attention)["num_key_value_groups"] = call.query_heads // call.kv_heads
        internals.set_attention(module, PAGED)
        internals.remove_waits(module)
        self._trunk = Trunk(module, calls)
        self._any_token = torch.zeros(1, dtype=torch.int64, device=kernels.device)

    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        self._place(pool, capacity.block_size, self._kv_format)

    def _place(self, pool: Tensor, block_size: int, stored: KvFormat) -> None:
        self._layers = []
        for index, call in enumerate(self._calls):
            cache = self._layout.view(pool, index, call.kv_heads, call.head_dim, block_size, stored)
            cache = replace(cache, least_scales=self._least_scales[index])
            group = self._layout.group_of(index)
            self._layers.append(PagedLayer(call.spec(pool.device), cache, group))

    def forward(self, step: DeviceStep) -> Tensor:
        return self._run(step, lambda x: x[step.scored_rows])

    def states(self, step: DeviceStep) -> Tensor:
        kept = []

        def keep(x: Tensor) -> Tensor:
            kept.append(x[step.scored_rows])
            return x[:0]

        self._run(step, keep)
        return kept.pop()

    def logits(self, states: Tensor) -> Tensor:
        with self._trunk.skipped():
            return self._call(self._any_token, self._any_token, lambda _: states)

    def _run(self, step: DeviceStep, pick: Callable[[Tensor], Tensor]) -> Tensor:
        attention = PagedPass(self._layers, step.batches, self._kernels)
        with attending(attention), self._embedding_images(step.images):
            logits = self._call(step.token_ids, step.batches[0].positions, pick)
        if next(attention.remaining, None) is not None:
            raise RuntimeError("the model skipped an attention layer")
        return logits

    def _embedding_images(self, images: StepImages | None) -> AbstractContextManager[object]:
        if images is None:
            return nullcontext()
        return self._module.get_input_embeddings().register_forward_hook(
            lambda module, ids, rows: rows.index_copy_(1, images.rows, images.embeddings[None])
        )

    def _call(self, ids: Tensor, positions: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        pick_rows.set(pick)
        output = self._module(
            input_ids=ids[None].long(), position_ids=positions[None].long(), use_cache=False
        )
        logits: Tensor = output.logits[0].float().contiguous()
        return logits

    def verify(self) -> None:
        """Two sequences, packed and in chunks, against each alone on the model's own attention."""
        vocab_size = self._module.get_output_embeddings().out_features
        generator = torch.Generator().manual_seed(0)
        sequences = [
            torch.randint(3, vocab_size, [span.stop], generator=generator).to(self._kernels.device)
            for span in _PROBE_STEPS[-1]
        ]
        paged, expected = self._run_paged(sequences), torch.cat([*map(self._run_alone, sequences)])
        if not len(expected):  # only rank 0 has logits
            return
        # Not the worst row: rounding may send a token to another expert.
        if not (error := float(row_errors(paged, expected).quantile(0.7))) <= self._tolerance:
            raise SetupError(
                f"cannot run this {self._module.config.model_type} model: on paged attention its "
                f"logits differ from transformers' ({error:.1%} in {self._kernels.dtype})"
            )

    def _run_alone(self, token_ids: Tensor) -> Tensor:
        pick_rows.set(lambda x: x)
        internals.set_attention(self._module, "eager")
        logits: Tensor = self._module(input_ids=token_ids[None], use_cache=False).logits[0]
        internals.set_attention(self._module, PAGED)
        return logits.float().clone()

    def _run_paged(self, sequences: Sequence[Tensor]) -> Tensor:
        """In a pool of its own, where each sequence has one block in each group."""
        kernels, groups, size = self._kernels, len(self._layout.groups), _PROBE_BLOCK
        ints = partial(torch.tensor, dtype=torch.int32, device=kernels.device)
        width = max(call.kv_heads * call.head_dim for call in self._calls)
        shape = self._layout.pool_shape(2 * groups, size * width * kernels.dtype.itemsize)
        pool = torch.zeros(shape, dtype=torch.uint8, device=kernels.device)
        self._place(pool, size, KvFormat(kernels.dtype))  # rounding would hide a wrong answer
        firsts, seconds = [], []
        for first, second in _PROBE_STEPS:
            count, positions = len(first) + len(second), ints([*first, *second])
            owners = ints([0] * len(first) + [1] * len(second))
            batches = [
                Batch(
                    positions,
                    slots=(2 * group + owners) * size + positions,
                    query_starts=ints([0, len(first), count]),
                    context_lens=ints([first.stop, second.stop]),
                    block_ids=ints([2 * group, 2 * group + 1]),
                    table_starts=ints([0, 1]),
                    max_query_len=max(len(first), len(second)),
                    max_context_len=size,
                )
                for group in range(groups)
            ]
            token_ids = torch.cat([sequences[0][list(first)], sequences[1][list(second)]]).int()
            logits = self.forward(DeviceStep(token_ids, batches, ints(range(count)))).clone()
            firsts.append(logits[: len(first)])
            seconds.append(logits[len(first) :])
        return torch.cat(firsts + seconds)
