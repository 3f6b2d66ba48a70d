"""What a vision tower takes, and the reading of its weights into transformers' modules."""

import copy
import math
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from shoal.engine.cache.image_room import ImageBytes, ImageShape
from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.interface import Kernels
from shoal.worker.loading.renaming import RenamedWeights
from shoal.worker.loading.weights import Weights
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.stock import internals
from shoal.worker.models.stock.hollow import hollow_model
from shoal.worker.vision.families.interface import ImageFamily
from shoal.worker.vision.operations import TOWER_ATTENTION, TowerOperations, operations_for
from shoal.worker.vision.tower import VisionTower

_PIXEL_BYTES = 3 * 4 * 6  # the processor and the tower hold several float32 copies


class VisionPlan:
    """A `TowerPlan`. It raises whatever transformers does of a config that it cannot build."""

    def __init__(self, family: ImageFamily, blueprint: Blueprint) -> None:
        self.traits, self._family, self._dtype = family.traits, family, blueprint.dtype
        text, largest = family.config.text_config, family.max_tokens
        self.shape = ImageShape(
            largest, (family.pass_tokens or largest) * self.traits.is_bidirectional
        )
        self.feature_shape = (1 + self.traits.deep_layers, text.hidden_size)
        # Near enough for mixtures too, whose active experts are about as wide as a dense layer.
        ranks = blueprint.settings.num_ranks
        self._token_cost = 12 * text.hidden_size**2 * text.num_hidden_layers // ranks
        self._outline = self._build()
        itemsize = blueprint.activation_bytes
        products = {id(each.weight) for each in self._outline.modules() if _is_product(each)}
        self.weight_bytes = sum(
            x.numel() * (self._dtype.itemsize if id(x) in products else itemsize)
            for x in self._outline.parameters()
        )
        self.cost = self._cost(itemsize)

    def lacking(self, weights: Weights) -> str | None:
        """A tensor of the tower that the checkpoint does not have."""
        own = self._own(weights, self._outline)
        return next((name for name in self._outline.state_dict() if name not in own), None)

    def load(self, weights: Weights, kernels: Kernels) -> VisionTower:
        model, operations = self._build(), operations_for(kernels)
        own = self._own(weights, model)
        for name, module in model.named_modules():
            if isinstance(module, PreTrainedModel):
                internals.set_attention(module, TOWER_ATTENTION)
            if _is_product(module):
                _load_product(module, name, own, operations)
            else:
                _load_plain(module, name, own, operations.kernels)
                operations.adopt(module)
        self._family.mend(model.base_model)
        return VisionTower(
            model.base_model, self._family, operations, self.feature_shape, self._token_cost
        )

    def _build(self) -> Any:
        """The whole model less its decoder, for the sake of its `get_image_features`."""
        config: PreTrainedConfig = copy.deepcopy(self._family.config)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        model = hollow_model(config, AutoModelForImageTextToText, dtype=torch.float32)
        del model.lm_head
        for name in dict(model.base_model.named_children()).keys() - self._family.MODULES:
            delattr(model.base_model, name)
        return model.eval()

    def _own(self, weights: Weights, model: PreTrainedModel) -> Weights:
        modules = set(self._family.MODULES)
        names = {name: name for name in weights.shapes if modules & set(name.split("."))}
        return internals.ConvertedWeights(RenamedWeights(weights, names), model)

    def _cost(self, itemsize: int) -> ImageBytes:
        family, vision = self._family, self._family.vision
        per_slot = math.prod(self.feature_shape) * itemsize
        pixels = family.patches_per_token * vision.patch_size**2 * _PIXEL_BYTES
        in_tower = family.patches_per_token * family.patch_elements * itemsize + 2 * per_slot
        if family.pass_tokens:
            return ImageBytes(per_slot, pixels, family.pass_tokens * in_tower)
        return ImageBytes(per_slot, pixels + in_tower)


def _is_product(module: Any) -> bool:
    if isinstance(module, nn.Conv2d | nn.Conv3d):
        is_padded = module.padding != "valid" and any(module.padding)
        return module.kernel_size == module.stride and not is_padded
    return type(module) is nn.Linear


def _load_product(module: Any, name: str, weights: Weights, operations: TowerOperations) -> None:
    kernels, shape, bias = operations.kernels, tuple(module.weight.shape), None
    matrix = weights.packed(f"{name}.weight", shape) if len(shape) == 2 else None
    matrix = matrix or Floats(kernels.dtype).encode(
        weights.read(f"{name}.weight", shape).flatten(1)
    )
    if module.bias is not None:
        bias = weights.read(f"{name}.bias", shape[:1])
    linear = kernels.pack(matrix, bias)
    # The modules around it cast their inputs to its weight's type.
    blank = torch.empty(0, dtype=kernels.activation_dtype, device=kernels.device)
    module.weight, module.bias = nn.Parameter(blank, requires_grad=False), None
    if len(shape) == 2:
        module.forward = partial(operations.project, linear)
    else:
        module.forward = partial(operations.convolve, linear, module.kernel_size)


def _load_plain(module: nn.Module, name: str, weights: Weights, kernels: Kernels) -> None:
    """Buffers that no checkpoint holds, such as frequencies, keep their values and their types."""
    own = (*module.named_parameters(name, False, False), *module.named_buffers(name, False, False))
    for path, tensor in own:
        if path in weights and tensor.is_floating_point():
            stored = weights.read(path, tensor.shape).to(kernels.dtype)
            value = weights.keep(stored, kernels.device, kernels.activation_dtype)
        else:
            value = tensor.to(kernels.device)
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        setattr(module, path.rpartition(".")[2], value)
