"""One forward pass with no weights, which shows what a model needs and whether it can be paged.

One token's embedding is NaN, and attention is replaced by something that keeps tokens apart. If
any other token ends up NaN, the model carries state between tokens that the cache would not hold.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from shoal.engine.errors import SetupError
from shoal.worker.formats.floats import Floats
from shoal.worker.models.sharding import MatrixShape
from shoal.worker.models.stock import internals
from shoal.worker.models.stock.assembly import Assembly, Share
from shoal.worker.models.stock.attention import Attend, AttentionCall, attending, dispatch
from shoal.worker.models.stock.hollow import Absent, HollowKernels, HollowWeights
from shoal.worker.models.stock.layers import pick_rows
from shoal.worker.models.stock.splitting import Units

TOKENS = 13  # a prime, so that the tensors which grow with the step are easy to tell
_MARKED = 5
_FORMAT = Floats(torch.float32)
_REHEARSED = "shoal_rehearsal"
_UNDERSTOOD = {"scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
_HARMLESS = {"dropout", "position_ids", "position_embeddings", "cache_position", "deterministic"}
_HARMLESS |= {"return_dict", "logits_to_keep"}
_MIXES = "it mixes tokens outside attention, through recurrent state, convolution or the like"


@dataclass(slots=True)
class Findings:
    calls: list[AttentionCall] = field(default_factory=list)
    unpacked: set[str] = field(default_factory=set)  # modules whose weights are read directly
    called: set[nn.Module] = field(default_factory=set)
    irregular: set[nn.Module] = field(default_factory=set)  # given other than a row a token
    multiplied: set[int] = field(default_factory=set)  # ids of what `F.linear` took as a weight
    objections: list[str] = field(default_factory=list)  # why the model cannot be paged
    vocab_size: int = 0
    matrices: Sequence[MatrixShape] = ()  # the shapes that the kernels hold
    plain_bytes: int = 0
    activations: int = 0  # elements alive at once, for each token


def rehearse(model: PreTrainedModel, share: Share, rank: int = 0, size: int = 1) -> Findings:
    """Uses up `model`, an empty float32 one."""
    assembly = Assembly(model, share, HollowWeights(), _FORMAT, HollowKernels(), Absent(rank, size))
    findings = Findings(matrices=assembly.matrices, plain_bytes=assembly.plain_bytes)
    for module in model.modules():
        module.register_forward_pre_hook(partial(_note_call, findings), with_kwargs=True)
    model.get_input_embeddings().register_forward_hook(_mark)
    with _Watcher(findings, assembly.stand_ins, model.get_output_embeddings()):
        logits = _forward(model, _Recorder(model, findings))
    findings.vocab_size = logits.shape[-1]
    if not findings.calls:
        findings.objections = ["its attention, if any, bypasses transformers' AttentionInterface"]
    elif _has_spread(logits[0]):
        findings.objections.append(_MIXES)
    return findings


def find_entangled(model: PreTrainedModel, share: Share, units: Units) -> set[str]:
    """The units in which one column or head affects the others, whatever the plan says of them.

    Here it is the first column of each projection that is NaN. Uses up `model`.
    """
    Assembly(model, share, HollowWeights(), _FORMAT, HollowKernels(), Absent(0, 1))
    names, entangled = {module: name for name, module in model.named_modules()}, set()
    head_dims: dict[str, int] = {}

    def mark(module: nn.Module, inputs: Any, output: Tensor) -> None:
        output[..., 0] = torch.nan

    def check(module: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        unit = names[module].rpartition(".")[0]
        if inputs[0][..., head_dims.get(unit, 1) :].isnan().any():
            entangled.add(unit)
        return torch.ones_like(inputs[0])

    def attend(module: nn.Module, *arguments: Any, **options: Any) -> Tensor:
        query, _, value = qkv = arguments[:3]
        head_dims[names[module]] = value.shape[-1]
        if any(x[:, 1:].isnan().any() for x in qkv):
            entangled.add(names[module])
        output = torch.ones(1, TOKENS, query.shape[1], value.shape[-1])
        output[:, :, 0] = torch.nan if names[module] in units else 1
        return output

    for layers in units.values():
        for layer in layers:
            module = model.get_submodule(layer.name)
            if layer.by_outputs:
                module.register_forward_hook(mark)
            else:
                module.register_forward_pre_hook(check)
    _forward(model, attend)
    return entangled


@torch.no_grad()
def _forward(model: PreTrainedModel, attend: Attend) -> Tensor:
    internals.set_attention(model, _REHEARSED)
    positions = torch.tensor([range(TOKENS)])
    pick_rows.set(lambda x: x[positions[0]])
    with attending(attend):
        output = model(input_ids=positions + 3, position_ids=positions, use_cache=False)
    logits: Tensor = output.logits
    return logits


def _note_call(findings: Findings, module: nn.Module, inputs: Any, named: Any) -> None:
    findings.called.add(module)
    x = next(iter((*inputs, *named.values())), None)
    if (
        not isinstance(x, Tensor)
        or x.shape[: -1 if x.is_floating_point() else None].numel() != TOKENS
    ):
        findings.irregular.add(module)


def _mark(module: nn.Module, inputs: Any, embeddings: Tensor) -> None:
    embeddings[0, _MARKED] = torch.nan


def _has_spread(rows: Tensor) -> bool:
    return bool(set(rows.flatten(1).isnan().any(1).nonzero().flatten().tolist()) - {_MARKED})


class _Recorder:
    def __init__(self, model: nn.Module, findings: Findings) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._findings = findings

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> Tensor:
        objections, heads = self._findings.objections, query.shape[1]
        given = {name for name, x in options.items() if x is not None and x is not False}
        if unknown := given - _UNDERSTOOD - _HARMLESS:
            objections.append(f"its attention takes {min(unknown)!r}, which the kernels lack")
        if any((x.shape[0], x.shape[2]) != (1, TOKENS) for x in (query, key, value)):
            raise SetupError("its attention does not see exactly one key for each token")
        if any(_has_spread(x[0].transpose(0, 1)) for x in (query, key, value)):
            objections.append(_MIXES)
        if heads % key.shape[1] or ("s_aux" in given and options["s_aux"].numel() != heads):
            objections.append("its heads do not form equal groups")
        window = getattr(attention_mask, "window", options.get("sliding_window"))
        if not _is_causal(attention_mask, window):
            objections.append("its attention is neither causal nor a sliding window")
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        shape = (heads, key.shape[1], key.shape[-1], value.shape[-1])
        self._findings.calls.append(
            AttentionCall(self._names[module], *shape, float(scale), window, options.get("softcap"))
        )
        output = torch.ones(1, TOKENS, heads, value.shape[-1])
        output[0, _MARKED] = torch.nan
        return output


def _make_mask(mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    """Some models state their window only in the mask."""
    zero, rows = torch.tensor(0), torch.tensor(range(TOKENS))
    allowed = mask_function(zero, zero, rows[:, None], rows[None]).expand(1, 1, TOKENS, TOKENS)
    mask = torch.zeros(allowed.shape).masked_fill(~allowed, -torch.inf)
    vars(mask)["window"] = options.get("local_size")
    return mask


def _is_causal(mask: Any, window: int | None) -> bool:
    expected = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril().triu(1 - (window or TOKENS))
    return hasattr(mask, "window") and torch.equal(mask[0, 0] == 0, expected)


AttentionInterface.register(_REHEARSED, dispatch)
AttentionMaskInterface.register(_REHEARSED, _make_mask)


class _Watcher(TorchFunctionMode):
    """Sees every torch call: direct uses of packed weights, home-made positions, live memory."""

    def __init__(self, findings: Findings, stand_ins: Mapping[str, Tensor], head: Any) -> None:
        super().__init__()
        self._findings, self._head = findings, head
        self._modules = {id(x): name.rpartition(".")[0] for name, x in stand_ins.items()}
        self._live: dict[int, int] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        findings, result = self._findings, func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        for argument in (*args, *(kwargs or {}).values()):
            for x in argument if isinstance(argument, list | tuple) else [argument]:
                if id(x) in self._modules:
                    findings.unpacked.add(self._modules[id(x)])
        if func is nn.functional.linear and len(args) > 1 and args[0].shape[:-1].numel() == TOKENS:
            findings.multiplied.add(id(args[1]))
        if func is torch.arange and len(result) == TOKENS:
            findings.objections.append("it counts positions itself, and ignores position_ids")
        storage = result.untyped_storage()
        if storage.nbytes() % TOKENS == 0 and id(storage) not in self._live:
            self._live[id(storage)] = storage.nbytes() // (4 * TOKENS)
            weakref.finalize(storage, self._live.pop, id(storage))
            if self._head not in findings.called:  # logits are counted by the row
                findings.activations = max(findings.activations, sum(self._live.values()))
        return result
