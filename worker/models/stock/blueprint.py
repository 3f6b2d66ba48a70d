"""Decides whether a stock model can run, and how it divides, from its config alone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from shoal.engine.cache.memory_plan import CacheShape, Footprint
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.kernels.interface import Kernels
from shoal.worker.loading.weights import Weights
from shoal.worker.models.cache_layout import CacheLayout
from shoal.worker.models.interface import Blueprint, Model
from shoal.worker.models.rotary import context_length
from shoal.worker.models.sharding import Heads
from shoal.worker.models.stock import internals
from shoal.worker.models.stock.assembly import Assembly, Share, build_empty
from shoal.worker.models.stock.model import StockDecoder
from shoal.worker.models.stock.rehearsal import Findings, find_entangled, rehearse
from shoal.worker.models.stock.splitting import Splitter

_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
_HYBRIDS = (
    "Recurrent layers run only beside attention, in the usual variants of Qwen3.5, Qwen3-Next, "
    "Nemotron-H, Granite 4 and LFM2"
)


class StockBlueprint(Blueprint):
    name = "transformers' modules on paged attention"
    takes_adapters = True

    def __init__(
        self, config: PreTrainedConfig, settings: EngineSettings, scheme: Scheme | None = None
    ) -> None:
        super().__init__(settings, scheme)
        self.config = config
        text_config = config.get_text_config(decoder=True)
        with self._refusing():
            if others := set(getattr(text_config, "layer_types", None) or ()) - _LAYER_TYPES:
                raise SetupError(
                    f"its {min(others)} layers need more than full or sliding attention, such as "
                    f"recurrent state or sparse attention. {_HYBRIDS}"
                )
            length = context_length(text_config, settings.max_model_len, self.notes)
            scout = self._build()
            if internals.is_stateful(scout):
                raise SetupError(f"it keeps recurrent state. {_HYBRIDS}")
            share = _scout(scout)
            whole = self._rehearse(share, 0, 1)
        self.vocab_size = whole.vocab_size
        self.layout = CacheLayout.of([call.cache_group(length) for call in whole.calls])
        self.context = CacheShape(self.layout.groups, length)
        first = whole.calls[0]
        self.heads = [Heads(range(first.query_heads), range(first.kv_heads))] * self.size
        self._own_kv = [[range(call.kv_heads) for call in whole.calls]]
        self._shares, self._findings = [share], [whole]
        if self.size > 1:
            self._divide(Splitter(scout, whole.calls, share.unpacked, self.size), share, whole)

    def kv_shapes(self, rank: int) -> list[tuple[int, int]]:
        return [(call.kv_heads, call.head_dim) for call in self._findings[rank].calls]

    def _kv_heads(self, rank: int) -> list[tuple[range, int]]:
        calls = self._findings[rank].calls
        return [(own, call.head_dim) for own, call in zip(self._own_kv[rank], calls, strict=True)]

    def footprint(self, rank: int) -> Footprint:
        found = self._findings[rank]
        # Rehearsals are in float32, as activations are on a CPU.
        plain_bytes = found.plain_bytes * self.activation_bytes // 4
        return self._footprint(rank, found.matrices, plain_bytes, found.activations)

    def load(self, weights: Weights, kernels: Kernels, collective: Collective) -> Model:
        model = self._build(kernels.activation_dtype)
        calls = self._findings[collective.rank].calls
        scales = [self.kv_format.least_scales(weights, call.module) for call in calls]
        if weights.has_saved_names:
            weights = internals.ConvertedWeights(weights, model)
        Assembly(model, self._shares[collective.rank], weights, self.format, kernels, collective)
        # Some processors round the inputs of int8 products to bfloat16, whatever the dtype.
        coarsest = torch.bfloat16 if self.settings.quantization or self.scheme else self.dtype
        return StockDecoder(model, calls, self.layout, kernels, coarsest, self.kv_format, scales)

    def _build(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        return build_empty(self.config, dtype, self.settings.trust_remote_code)

    def _rehearse(self, share: Share, rank: int, size: int) -> Findings:
        findings = rehearse(self._build(), share, rank, size)
        if findings.objections:
            raise SetupError(findings.objections[0])
        return findings

    def _divide(self, splitter: Splitter, share: Share, whole: Findings) -> None:
        """Split as much as the model's code allows: it may have its own widths written in."""
        with self._refusing():
            units = set(splitter.open_units)
            units -= find_entangled(self._build(), share, splitter.open_units)
            attentions = units & {call.module for call in whole.calls}
            for opened in (units, attentions, units - attentions):
                with suppress(RuntimeError, ValueError, IndexError):
                    self._try(splitter, share, whole, opened)
                    break
            else:
                self._try(splitter, share, whole, set())
        if not splitter.has_plan:
            self.notes.append(
                f"{self.config.model_type} has no tensor-parallel plan for its layers, so they "
                "and their KV are replicated on every rank; only the vocabulary and experts split"
            )
        elif any(a == b for a, b in zip(self._findings[0].calls, whole.calls, strict=True)):
            self.notes.append(
                f"the tensor-parallel plan of {self.config.model_type} does not split its heads, "
                "so attention and its KV are replicated on every rank"
            )

    def _try(self, splitter: Splitter, share: Share, whole: Findings, opened: set[str]) -> None:
        shares, findings, heads = [], [], []
        for rank in range(self.size):
            cuts = splitter.cuts(rank, opened)
            shares.append(replace(share, cuts=cuts))
            findings.append(self._rehearse(shares[-1], rank, self.size))
            own = [splitter.heads(call, cuts, rank) for call in whole.calls]
            if findings[-1].calls != [
                replace(call, query_heads=len(part.queries), kv_heads=len(part.kv))
                for call, part in zip(whole.calls, own, strict=True)
            ]:
                raise SetupError("its attention does not follow the width of its projections")
            heads.append(own)
        self._shares, self._findings, self.heads = shares, findings, [own[0] for own in heads]
        self._own_kv = [[each.kv for each in own] for own in heads]

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        refusal = f"cannot run this {self.config.model_type} model"
        try:
            yield
        except SetupError as error:
            raise SetupError(f"{refusal}: {error}") from None
        except Exception as error:  # a model's own code may raise anything
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            if "trust_remote_code" in str(error):
                cause = "it needs code that ships with it; if you trust that, --trust-remote-code"
            raise SetupError(f"{refusal} as a decoder on paged attention ({cause})") from error


def _scout(model: PreTrainedModel) -> Share:
    """A first rehearsal, which finds the modules to leave alone."""
    found = rehearse(model, Share())
    unused = {
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and found.called.isdisjoint(module.modules())
    }
    regular = found.called - found.irregular
    adaptable = {name for name, module in model.named_modules() if module in regular}
    multiplying = {
        name
        for name, module in model.named_modules()
        if module in regular
        and name not in found.unpacked
        and id(dict(module.named_parameters(recurse=False)).get("weight")) in found.multiplied
    }
    return Share({}, *map(frozenset, (found.unpacked, unused, adaptable, multiplying)))
