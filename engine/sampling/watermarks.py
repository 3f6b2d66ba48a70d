"""transformers' watermarks, made fit for checking drafts and for a device that runs ahead."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import SynthIDTextWatermarkingConfig, WatermarkingConfig

from shoal.engine.options.model import SynthIdWatermark, Watermark
from shoal.engine.sampling.history import History
from shoal.engine.sampling.pipeline import MAX_GUESSES, Processor
from shoal.engine.sampling.rules import HostProcessor
from shoal.engine.sampling.stock_processor import StockProcessor


def watermark_processor(
    options: Watermark | SynthIdWatermark, vocab_size: int, device: torch.device
) -> Processor:
    """Each choice needs a `copy.copy` of it."""
    is_green = isinstance(options, Watermark)
    kind: Any = WatermarkingConfig if is_green else SynthIDTextWatermarkingConfig
    stock = kind(**options.model_dump()).construct_processor(vocab_size, device)
    return _GreenList(stock) if is_green else _SynthId(stock, {})


class _GreenList(HostProcessor):
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return StockProcessor(self._stock)(input_ids, scores)

    def on_host(self, history: History, scores: Tensor) -> Tensor:
        stock, device = self._stock, scores.device
        if stock.seeding_scheme == "selfhash":  # its seeds are the best tokens, which must be read
            return self(history.tensor(device), scores)
        if len(history) < stock.context_width:
            return scores
        stock.set_seed(torch.tensor(history.last(1), device="cpu"))
        shuffled = torch.randperm(stock.vocab_size, device=device, generator=stock.rng)
        green = shuffled[: stock.greenlist_size]
        return scores.index_copy(1, green, scores.index_select(1, green) + stock.bias)


class _SynthId:
    """It gathers state from every call, so it keeps enough to go back to before a wrong guess."""

    def __init__(self, stock: Any, states: dict[int, Any]) -> None:
        self._stock, self._states = stock, states  # by the length of `input_ids`

    def __copy__(self) -> "_SynthId":
        return _SynthId(copy.copy(self._stock), dict(self._states))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        length = input_ids.shape[1]
        self._stock.state = copy.copy(self._states.get(length - 1))
        marked = StockProcessor(self._stock)(input_ids, scores)
        self._states[length] = self._stock.state
        self._states.pop(length - MAX_GUESSES - 2, None)
        return marked
