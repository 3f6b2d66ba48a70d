"""Makes a checkpoint of a trainer's named tensors. Those that it leaves out keep their values."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import recipe_of
from shoal.worker.loading import files
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.config import quantization_of
from shoal.worker.loading.fingerprint import READ_WHOLE_BYTES
from shoal.worker.models.stock.internals import ConvertedWeights, tied_names

Named = tuple[str, Tensor]

# What DDP, torch.compile, FSDP, checkpointing and PEFT add to a name.
_WRAPPING = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+|_orig_mod\.|_\w+_wrapped_module\.|base_layer\."
)
# sentence-transformers numbers its modules, of which the first wraps transformers' model.
_NUMBERED = re.compile(r"^0\.(?:auto_)?model\.|^([1-9])\.")
_SHARD_BYTES = READ_WHOLE_BYTES  # as much as is held at once


def with_tensors(current: Checkpoint, tensors: Iterable[Named]) -> Checkpoint:
    if quantization_of(current.config):
        raise SetupError(
            "this checkpoint is quantized, so it takes new weights only as a folder in its own "
            "format; to send tensors, start from the unquantized one with quantization="
        )
    twin = current.twin()
    _write(_Merger(current, twin.path).merged(tensors), twin.path)
    return current.in_twin(twin)


class _Merger:
    """transformers' models have other names than their checkpoints, and may join experts."""

    def __init__(self, current: Checkpoint, folder: Path) -> None:
        self._current, self._stored = current, current.weights
        models = _outlines(current)
        self._views = [ConvertedWeights(self._stored, model) for model in models]
        self._ties = {name: tied for model in models for name, tied in tied_names(model).items()}
        self._modules = [own for _, own in files.modules_in(folder)]
        self._waiting: dict[str, Tensor] = {}  # for the rest of what is stored with them

    def merged(self, given: Iterable[Named]) -> Iterator[Named]:
        """Every tensor of the new checkpoint."""
        left, seen = dict.fromkeys(self._stored.shapes), set[str]()
        for name, tensor in self._as_stored(given, seen):
            self._check(name, tensor)
            if left.pop(name, True):
                raise SetupError(f"the weight {name!r} is given twice")
            yield name, tensor
        if not seen:
            raise SetupError("no tensors were given")
        for name in left:
            yield name, self._stored.read_codes(name).clone()
        if left:
            self._current.check_unchanged()

    def _as_stored(self, given: Iterable[Named], seen: set[str]) -> Iterator[Named]:
        tied: dict[str, Tensor] = {}
        for given_name, tensor in map(_on_host, given):
            name = _NUMBERED.sub(self._module_prefix, given_name)
            if name in seen:
                raise SetupError(f"the weight {name!r} is given twice")
            seen.add(name)
            if name in self._ties:
                tied[name] = tensor
            else:
                yield from self._convert(name, tensor).items()
        for name in self._waiting:
            raise SetupError(f"the checkpoint stores {name!r} joined to others, so give those too")
        for group in {tuple(self._ties[name]) for name in tied}:
            yield from self._retied(group, tied).items()

    def _module_prefix(self, found: re.Match[str]) -> str:
        if not found[1]:
            return ""
        number = int(found[1])
        return f"{self._modules[number]}." if number < len(self._modules) else found[0]

    def _convert(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if name in self._stored.shapes:
            return {name: tensor}
        if (view := next((view for view in self._views if name in view), None)) is None:
            if name.startswith("pooler.") and recipe_of(self._current.config):
                return {}  # transformers gives an encoder one, and no embedding reads it
            hint = "; merge the adapter first, and leave out its tensors" * ("lora_" in name)
            raise SetupError(f"the model has no weight named {name[:200]!r}{hint}")
        _check_shape(name, tensor, view.shapes[name])
        self._waiting[name], together = tensor, view.stored_with(name)
        if not together <= self._waiting.keys():
            return {}
        return view.as_stored({each: self._waiting.pop(each) for each in together})

    def _retied(self, group: Iterable[str], given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Any one name of a tied weight stands for all that have had its values."""
        own = [name for name in group if name in given]
        keys = {name: key for name in group if (key := self._stored_key(name))}
        roots = dict(zip(keys, self._stored.tied([*keys.values()]), strict=True))
        first = next(iter(roots.values()))
        made: dict[str, Tensor] = {}
        for name in own:
            for other, key in keys.items():
                if roots[other] != roots.get(name, first):
                    continue
                if key in made and not torch.equal(made[key], given[name]):
                    raise SetupError(f"{' and '.join(map(repr, own))} are tied, but they differ")
                made[key] = given[name].clone()
        return made

    def _stored_key(self, name: str) -> str | None:
        for view in self._views:
            if name in view:
                return next(iter(view.as_stored({name: torch.empty(0)})))
        return None

    def _check(self, name: str, tensor: Tensor) -> None:
        _check_shape(name, tensor, self._stored.shapes[name])
        if tensor.is_floating_point() != self._stored.read_codes(name).is_floating_point():
            raise SetupError(f"the weight {name!r} cannot be {tensor.dtype}")


def _outlines(checkpoint: Checkpoint) -> list[Any]:
    """The models, without weights, that a trainer may have made of it."""
    config, trust = checkpoint.config, checkpoint.trust_remote_code
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    makers = [kind._from_config for kind in named if kind]
    recipe = recipe_of(config)
    autos = [transformers.AutoModelForCausalLM] if recipe is None or recipe.is_causal else []
    for auto in (*autos, transformers.AutoModel) if recipe else autos:
        makers.append(partial(auto.from_config, trust_remote_code=trust))
    models = []
    for make in makers:
        with suppress(ValueError), torch.device("meta"):  # it has no such class
            models.append(make(deepcopy(config)))
    return models


def _on_host(item: Any) -> Named:
    """A copy, since a trainer may reuse its buffer for the next."""
    match item:
        case (str(name), Tensor() as tensor):
            if tensor.is_meta or hasattr(tensor, "full_tensor"):
                raise SetupError(f"the values of {name!r} are not all here; gather them first")
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            return _WRAPPING.sub("", name), copy.copy_(tensor.detach())
    raise SetupError(f"each item must be a name and a tensor, not {type(item).__name__}")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise SetupError(
            f"the weight {name!r} has the shape {list(tensor.shape)}, and must have {list(shape)}"
        )


def _write(tensors: Iterable[Named], folder: Path) -> None:
    """A small model gets the file that `save_pretrained` writes, and so the same fingerprint."""
    shard: dict[str, Tensor] = {}
    places: dict[str, str] = {}
    size = 0

    def save(file: str) -> None:
        save_file(shard, folder / file, {"format": "pt"})
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            save(f"model-{len(places)}.safetensors")
            size = 0
        shard[name], size = tensor.contiguous(), size + tensor.nbytes
    if not places:
        return save(files.WEIGHTS[0])
    save(f"model-{len(places)}.safetensors")
    (folder / files.WEIGHTS[1]).write_text(json.dumps({"metadata": {}, "weight_map": places}))
