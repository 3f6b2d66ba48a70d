"""Builds a stock model on the meta device, then gives it one rank's share of the weights."""

import copy
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import GELUTanh, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from shoal.engine.errors import SetupError
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.interface import Matrix, WeightFormat
from shoal.worker.formats.published.scheme import OUTPUT_PROJECTION
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.low_rank.sites import Origin, SiteUse, StoredPart
from shoal.worker.kernels.operands import ExpertWeight, Linear
from shoal.worker.loading.weights import StackedExpert, Weights
from shoal.worker.models.expert_parts import ExpertParts
from shoal.worker.models.sharding import EMBEDDING, MatrixShape, split
from shoal.worker.models.stock import internals
from shoal.worker.models.stock.experts import Experts, GroupedExperts
from shoal.worker.models.stock.hollow import hollow_model
from shoal.worker.models.stock.layers import Cut, Head, PackedEmbedding, Projection
from shoal.worker.models.stock.own_products import adapt_own_product
from shoal.worker.models.vocabulary import VocabularySlice

_BUILDING = threading.Lock()  # both accelerate and transformers patch torch while a model is built


@dataclass(frozen=True, slots=True)
class Share:
    """What one rank does with a model's modules, by name."""

    cuts: Mapping[str, Cut] = field(default_factory=dict)
    unpacked: frozenset[str] = frozenset()  # the model reads their weights without calling them
    unused: frozenset[str] = frozenset()  # towers for images or sound
    adaptable: frozenset[str] = frozenset()  # they are given each token once, in order
    multiplying: frozenset[str] = frozenset()  # they pass their own weight to `F.linear`


def build_empty(config: PreTrainedConfig, dtype: torch.dtype, remote_code: bool) -> PreTrainedModel:
    with _BUILDING:
        model = hollow_model(
            copy.deepcopy(config),
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=remote_code,
        )
    model.eval().requires_grad_(False)
    return model


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """A plain linear layer's outputs and inputs. A subclass may do anything, and is left alone."""
    if type(module) is nn.Linear:
        return module.out_features, module.in_features
    return (module.nf, module.nx) if type(module) is Conv1D else None


class Assembly:
    """Fills in `model`. Large matrices go to the kernels; the rest stay torch's parameters."""

    def __init__(
        self,
        model: PreTrainedModel,
        share: Share,
        weights: Weights,
        weight_format: WeightFormat,
        kernels: Kernels,
        collective: Collective,
    ) -> None:
        self._share, self._weights = share, weights
        self._format, self._kernels, self._collective = weight_format, kernels, collective
        self._needs_float32 = internals.needs_float32(model, kernels.activation_dtype)
        self._stored_as: dict[str, str] = {}
        for names in {tuple(names) for names in internals.tied_names(model).values()}:
            self._stored_as |= zip(names, weights.tied(names), strict=True)
        self._tables: dict[str, Linear] = {}
        self.stand_ins: dict[str, Tensor] = {}  # for the weights that the kernels now hold
        self.plain_bytes = 0  # of the others
        self.matrices: list[MatrixShape] = []

        modules = {module: name for name, module in model.named_modules()}
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if type(head) is not nn.Linear or modules[head] in share.unpacked:
            raise SetupError("its output projection is not a plain linear layer")
        self._pack_head(modules[head], head)
        if isinstance(embedding, nn.Embedding) and modules[embedding] not in share.unpacked:
            self._pack_embedding(modules[embedding], embedding)
        for module, name in modules.items():
            if any(f"{name}.".startswith(f"{tower}.") for tower in share.unused):
                self._stand_in(name, module, *dict(module.named_parameters(recurse=False)))
                continue
            if module is not head and name not in share.unpacked:
                self._pack(name, module)
            self._fill(name, module)
            if name in share.multiplying:
                adapt_own_product(name, module, kernels)

    def _pack(self, name: str, module: nn.Module) -> None:
        if internals.is_experts(module):
            self._pack_experts(name, module)
        elif (shape := linear_shape(module)) and not self._needs_float32(f"{name}.weight"):
            cut = self._share.cuts.get(name, Cut())
            linear = self._adapt(name, self._read_linear(name, module, cut), shape, cut)
            module.forward = Projection(linear, cut, shape[0], self._kernels, self._collective)
        elif type(module) in (GELUTanh, NewGELUActivation):  # the same function, in one pass
            module.forward = self._kernels.gelu_tanh

    def _pack_head(self, name: str, head: nn.Linear) -> None:
        vocabulary = VocabularySlice(head.out_features, self._kernels, self._collective)
        linear = self._read_linear(name, head, Cut(outputs=vocabulary.tokens), OUTPUT_PROJECTION)
        self._tables[self._stored_name(f"{name}.weight")] = linear
        shape = (head.out_features, head.in_features)
        linear = self._adapt(name, linear, shape, Cut(vocabulary.tokens), "scored")
        head.forward = Head(linear, vocabulary, self._kernels.activation_dtype)  # type: ignore[assignment]

    def _pack_embedding(self, name: str, embedding: nn.Embedding) -> None:
        vocabulary = VocabularySlice(embedding.num_embeddings, self._kernels, self._collective)
        table = self._tables.get(self._stored_name(f"{name}.weight"))
        if table is None:
            cut = Cut(vocabulary.tokens)
            table = self._kernels.pack(self._read_matrix(name, embedding, cut, EMBEDDING))
        self._stand_in(name, embedding, "weight")
        shape = (embedding.num_embeddings, embedding.embedding_dim)
        table = self._adapt(name, table, shape, Cut(vocabulary.tokens), "lookup")
        PackedEmbedding.adopt(embedding, table, vocabulary)

    def _pack_experts(self, name: str, module: Any) -> None:
        first, activate = internals.expert_layout(module)
        own = split(len(module.down_proj), self._collective.size)[self._collective.rank]
        up, down = (self._expert_weights(name, module, key, own) for key in (first, "down_proj"))
        kind = GroupedExperts if GroupedExperts.suits((up, down), self._kernels) else Experts
        module.forward = experts = kind(own, (up, down), activate, self._kernels, self._collective)
        if name in self._share.adaptable and own:
            experts.adapt(*_expert_origins(name, module, first, own))

    def _adapt(
        self, name: str, linear: Linear, shape: tuple[int, int], cut: Cut, use: SiteUse = "tokens"
    ) -> Linear:
        if name not in self._share.adaptable:
            return linear
        rows, columns = (
            range(n) if own is None else own
            for n, own in zip(shape, (cut.outputs, cut.inputs), strict=True)
        )
        part = StoredPart(f"{name}.weight", shape, rows, columns, is_transposed=use == "lookup")
        return self._kernels.adapters.attach(linear, Origin.joining([part], use=use))

    def _expert_weights(self, name: str, module: Any, key: str, own: range) -> list[ExpertWeight]:
        biases = self._read(name, module, f"{key}_bias", own) if module.has_bias else None
        weights = [
            ExpertWeight([matrix], None if biases is None else biases[index])
            for index, matrix in enumerate(self._read_experts(name, module, key, own))
        ]
        self._stand_in(name, module, key, f"{key}_bias")
        return weights

    def _read_experts(self, name: str, module: Any, key: str, own: range) -> Iterator[Matrix]:
        total, *shape = getattr(module, key).shape
        height, width = reversed(shape) if module.is_transposed else shape
        self.matrices.append((len(own) * height, width, f"{name}.0.down_proj"))
        floats = None
        for index, number in enumerate(own):
            expert = StackedExpert(number, total, module.is_transposed)
            matrix = self._weights.packed(_join(name, key), (height, width), expert=expert)
            if matrix is None:
                floats = self._read(name, module, key, own) if floats is None else floats
                matrix = self._format.encode(
                    floats[index].T if module.is_transposed else floats[index]
                )
            yield matrix

    def _read_linear(self, name: str, module: nn.Module, cut: Cut, table: str = "") -> Linear:
        weight, bias = self._read_matrix(name, module, cut, table), None
        if module.bias is not None and (cut.inputs is None or self._collective.rank == 0):
            bias = self._read(name, module, "bias", cut.outputs)
        self._stand_in(name, module, "weight", "bias")
        return self._kernels.pack(weight, bias)

    def _read_matrix(self, name: str, module: Any, cut: Cut, table: str = "") -> Matrix:
        stored, shape = self._stored_name(_join(name, "weight")), module.weight.shape
        form = self._format.for_tables() if table else self._format
        matrix: Matrix
        if isinstance(module, Conv1D):  # its floats are transposed, and its codes are not
            matrix = self._weights.packed(
                stored, shape[::-1], cut.outputs, cut.inputs
            ) or form.encode(self._read(name, module, "weight", cut.inputs, cut.outputs).T)
        else:
            matrix = form.read(self._weights, stored, shape, cut.outputs, cut.inputs)
        self.matrices.append((matrix.outputs, matrix.inputs, table or name))
        return matrix

    def _fill(self, name: str, module: nn.Module) -> None:
        """Load what the kernels did not take."""
        saved = {key for key in module.state_dict() if "." not in key}
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        for key, empty in (parameters | buffers).items():
            full_name = _join(name, key)
            if full_name in self.stand_ins:
                continue
            value, dtype = empty, torch.float32 if self._needs_float32(full_name) else empty.dtype
            # A buffer that the checkpoint lacks keeps its first value, as in transformers.
            if key in parameters or (key in saved and full_name in self._weights.shapes):
                value = self._read(name, module, key)
            value = self._weights.keep(value, self._kernels.device, dtype)
            self.plain_bytes += value.nbytes
            setattr(module, key, nn.Parameter(value, False) if key in parameters else value)

    def _stand_in(self, name: str, module: nn.Module, *keys: str) -> None:
        """Models ask weights for their dtype and device. Any other use of one gives NaN."""
        for key in keys:
            if (empty := getattr(module, key, None)) is not None:
                value = torch.tensor(torch.nan).to(self._kernels.device, empty.dtype)
                stand_in = nn.Parameter(value.expand(empty.shape), False)
                setattr(module, key, stand_in)
                self.stand_ins[_join(name, key)] = stand_in

    def _read(self, name: str, module: nn.Module, key: str, *parts: range | None) -> Tensor:
        stored = self._stored_name(_join(name, key))
        return self._weights.read(stored, getattr(module, key).shape, *parts)

    def _stored_name(self, name: str) -> str:
        return self._stored_as.get(name, name)


def _expert_origins(name: str, module: Any, first: str, own: range) -> tuple[Origin, Origin]:
    total, *shape = module.down_proj.shape
    hidden, width = reversed(shape) if module.is_transposed else shape
    parts = ExpertParts(name, total, hidden, width, is_gated=first == "gate_up_proj")
    origin = partial(Origin, experts=len(own), elsewhere=total - len(own))
    return (
        origin(
            lambda e: parts.opening((own.start + e) % total, range(width)),
            (1 + parts.is_gated) * width,
        ),
        origin(
            lambda e: parts.closing((own.start + e) % total, range(hidden), range(width)), hidden
        ),
    )


def _join(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key
