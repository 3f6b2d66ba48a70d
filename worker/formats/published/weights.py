"""A quantized checkpoint under the names that its floats would have."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.formats.interface import Matrix, join
from shoal.worker.formats.published.scheme import Scheme
from shoal.worker.formats.published.stored import StoredModule
from shoal.worker.loading.weights import ANY_SHAPE, Shape, StackedExpert, Weights

# Each matches a tensor that only a quantized matrix has, and gives the start of the matrix's name.
_MODULE_TENSOR = re.compile(r"(.*\.)(?:qweight|qzeros|g_idx|weight_(?:packed|scale|scale_inv))")
_STACK_TENSOR = re.compile(r"(.*experts\.\w+_proj)_(?:blocks|scales|scale_inv|(?:weight_)?scale)")
_MODULE_EXTRA = re.compile(  # all but the scales that a rounded KV cache reads
    r"(?!(k|v|output)_scale)(weight_\w+|scales|qweight|qzeros|g_idx|\w+_(scale|zero_point))"
)
# Unpacking takes several times a matrix's own size, so a large one is read in runs of rows.
_MOST_RUNS, _LEAST_WEIGHTS_IN_A_RUN = 8, 1 << 19


class QuantizedWeights(Weights):
    """`read` decodes a matrix, for the few that have to be floats, and `packed` does not."""

    def __init__(self, stored: Weights, scheme: Scheme) -> None:
        self._stored, self._scheme, self.has_saved_names = stored, scheme, stored.has_saved_names
        self._quantized: set[str] = set()
        plain = {}
        for name, shape in stored.shapes.items():
            if name.endswith(".pre_quant_scale"):
                raise SetupError(f"Shoal cannot apply {name!r}, a factor on a layer's inputs")
            if found := _MODULE_TENSOR.fullmatch(name):
                self._quantized.add(f"{found[1]}weight")
            elif found := _STACK_TENSOR.fullmatch(name):
                self._quantized.add(found[1])
            else:
                plain[name] = shape
        self.shapes = {name: shape for name, shape in plain.items() if not self._is_extra(name)}
        self.shapes |= dict.fromkeys(self._quantized, ANY_SHAPE)

    def packed(
        self,
        name: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
        expert: StackedExpert | None = None,
    ) -> Matrix | None:
        if name not in self._quantized:
            return None
        height, width = shape
        rows = range(height) if outputs is None else outputs
        columns = range(width) if inputs is None else inputs
        count = min(len(rows) * width // _LEAST_WEIGHTS_IN_A_RUN, _MOST_RUNS) or 1
        runs = (rows[len(rows) * i // count : len(rows) * (i + 1) // count] for i in range(count))
        modules = (StoredModule(self._stored, name, height, width, run, expert) for run in runs)
        return join([self._matrix(module, columns) for module in modules])

    def _matrix(self, module: StoredModule, columns: range) -> Matrix:
        coded = self._scheme.read(module)
        if not coded.has_finite_scales:
            raise SetupError(f"the checkpoint has NaN or infinity in the scales of {module.name!r}")
        return coded.matrix(self._scheme.dtype, module.inputs, columns)

    def stored_shape(self, name: str) -> Shape:
        return self._stored.stored_shape(name)

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        if name not in self._quantized:
            return self._stored._read(name, shape, index)
        if len(shape) != 2:
            raise SetupError(f"the weight {name!r} is quantized, but this model needs it as floats")
        rows, columns, *_ = (*index, slice(None), slice(None))
        matrix = self.packed(name, shape, range(shape[0])[rows], range(shape[1])[columns])
        assert matrix
        return matrix.decode(torch.float32)

    def _is_extra(self, name: str) -> bool:
        if name.removesuffix("_weight_scale_2").removesuffix("_input_scale") in self._quantized:
            return True
        module, _, key = name.rpartition(".")
        return f"{module}.weight" in self._quantized and bool(_MODULE_EXTRA.fullmatch(key))
