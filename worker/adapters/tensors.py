"""Reads an adapter's file of tensors as PEFT would, and accounts for every one of them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.adapters.catalogue import AdaptableTensor, Catalogue
from shoal.worker.adapters.config import CONFIG, AdapterConfig
from shoal.worker.adapters.names import plain_name
from shoal.worker.kernels.low_rank.layout import Factors
from shoal.worker.kernels.low_rank.sites import MAX_RANK
from shoal.worker.loading.renaming import replaced
from shoal.worker.loading.weights import FileWeights, Weights

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TOWER = re.compile(r"vis(ual|ion)|audio|projector|connector")
_COMPARED_ROWS = 4096


class SavedPair(NamedTuple):
    """The factors of one tensor, as the file has them."""

    name: str  # of that tensor
    a: Tensor
    b: Tensor
    rank: int
    scale: float
    is_embedding: bool


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Into memory, as a trainer may write the file again at any moment."""
    if path.suffix != ".safetensors":
        saved = FileWeights([path])
        return {name: saved.read_codes(name).clone() for name in saved.shapes}
    try:
        return safetensors.torch.load(path.read_bytes())
    except (SafetensorError, KeyError) as error:
        raise SetupError(f"{path.name} is not a whole safetensors file: {error!s:.200}") from None


def find_pairs(
    tensors: Mapping[str, Tensor], config: AdapterConfig
) -> tuple[list[SavedPair], dict[str, Tensor]]:
    """The factors, and the other tensors."""
    halves: dict[tuple[str, int, bool], dict[str, Tensor]] = defaultdict(dict)
    others = {}
    for key, tensor in sorted(tensors.items()):
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise SetupError(f"the tensor {key[:200]!r} is {tensor.dtype}, and must be floats")
        if found := _FACTOR.fullmatch(name := key.removeprefix(_PREFIX)):
            place = (found[1], found[2].count("."), bool(found[4]))
            halves[place][found[3] or found[4]] = tensor
        else:
            others[name] = tensor
    if not halves:
        raise SetupError("it has no lora_A and lora_B tensors")
    return [_pair(*place, own, config) for place, own in halves.items()], others


def _pair(
    module: str, depth: int, is_embedding: bool, halves: dict[str, Tensor], config: AdapterConfig
) -> SavedPair:
    """PEFT wraps a module once for each parameter that it targets. The last is the outermost."""
    if missing := {"A", "B"} - halves.keys():
        raise SetupError(f"{module[:200]!r} lacks its lora_{missing.pop()}")
    parameters = config.parameters_of(module)
    if depth < len(parameters):
        name = known_as = f"{module}.{parameters[-1 - depth]}"
    else:
        is_tied = is_embedding or module.endswith("lm_head")
        is_implied = is_tied and (config.model_extra or {}).get("ensure_weight_tying")
        key = "target_parameters" if depth else config.key_that_leaves_out(module)
        if key and not is_implied:
            raise SetupError(f"it has tensors for {module[:200]!r}, which its {key} leaves out")
        name, known_as = f"{module}.weight", module
    return SavedPair(name, halves["A"], halves["B"], *config.rank_and_scale(known_as), is_embedding)


def digest_of_pairs(pairs: Sequence[SavedPair]) -> str:
    """Of all that decides the arithmetic, and of nothing else."""
    digest = blake2b(digest_size=16)
    for pair in pairs:
        digest.update(repr((pair.name, pair.rank, pair.scale, pair.is_embedding)).encode())
        for tensor in (pair.a, pair.b):
            digest.update(repr((tensor.dtype, tensor.shape)).encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fit_pairs(
    pairs: Sequence[SavedPair],
    catalogue: Catalogue,
    renamed: Sequence[tuple[str, str]],
    dtype: torch.dtype,
) -> dict[str, Factors]:
    """By plain name, scaled and in the model's dtype. `renamed` is an `Architecture`'s."""
    known: dict[str, tuple[SavedPair, AdaptableTensor]] = {}
    for pair in pairs:
        name = plain_name(replaced(pair.name, renamed))
        if name in known:
            raise SetupError(f"it changes {name[:200]!r} twice")
        if tensor := catalogue.tensors.get(name):
            known[name] = pair, tensor
        elif not _TOWER.search(name):
            raise SetupError(
                f"it changes {pair.name[:200]!r}, which is not a weight of this model that Shoal "
                "can adapt; check that it was made for this model"
            )
        elif pair.b.any():  # training on text alone leaves a tower's at zero
            raise SetupError(f"it changes {pair.name[:200]!r}; only the text decoder is adapted")
    # PEFT has saved stacks either way round. A square one follows the others.
    is_swapped = any(t.experts and p.a.shape[-1:] != t.shape[1:] for p, t in known.values())
    return {name: _fit(*each, is_swapped, dtype) for name, each in known.items()}


def _fit(pair: SavedPair, tensor: AdaptableTensor, is_swapped: bool, dtype: torch.dtype) -> Factors:
    is_swapped = pair.is_embedding or (is_swapped and bool(tensor.experts))
    outputs, inputs = tensor.shape[::-1] if is_swapped else tensor.shape
    latents, a, b = pair.rank * (tensor.experts or 1), pair.a, pair.b
    if (a.shape, b.shape) != ((latents, inputs), (outputs, latents)):
        raise SetupError(
            f"its factors of {pair.name!r} have the shapes {[*a.shape]} and {[*b.shape]}, but this "
            f"model and a rank of {pair.rank} in {CONFIG} imply {[latents, inputs]} and "
            f"{[outputs, latents]}; check that it was made for this model"
        )
    if pair.rank > MAX_RANK:
        raise SetupError(f"its rank is {pair.rank}, and the most is {MAX_RANK}")
    a, b = a.to(dtype), (b.float() * pair.scale).to(dtype)
    if not (a.isfinite().all() and b.isfinite().all()):
        raise SetupError(f"its factors of {pair.name!r} are not all finite in {dtype}")
    if tensor.experts:
        a, b = a.reshape(-1, pair.rank, inputs), b.reshape(outputs, pair.rank, -1).permute(2, 0, 1)
    return Factors(b.mT, a.mT) if is_swapped else Factors(a, b)


def check_copies(others: Mapping[str, Tensor], weights: Weights) -> None:
    """PEFT saves whole tables beside their factors, and loads them over the model's."""
    stored = {plain_name(name): name for name in weights.shapes} if others else {}
    for key, tensor in others.items():
        if "lora_" in key or not key.endswith((".weight", ".bias")) or not tensor.dim():
            raise SetupError(f"it has the tensor {key[:200]!r}, which is no factor of plain LoRA")
        # A table that is tied is stored under another name.
        own = stored.get(plain_name(key.replace(".base_layer.", ".")))
        names = [own] if own else weights.shapes
        if not any(_is_copy(tensor, weights, name) for name in names):
            raise SetupError(
                f"its tensor {key[:200]!r} replaces a weight of the model with other values or "
                "another shape, which Shoal cannot do for one request"
            )


def _is_copy(tensor: Tensor, weights: Weights, name: str) -> bool:
    """But for rounding to 16 bits, as a trainer may have loaded the model in those."""
    if weights.shapes[name] != tensor.shape:
        return False
    for start in range(0, len(tensor), _COMPARED_ROWS):
        rows = range(start, min(start + _COMPARED_ROWS, len(tensor)))
        own = weights.read(name, tensor.shape, rows).to("cpu", torch.float32)
        if not torch.allclose(tensor[start : rows.stop].float(), own, rtol=2**-8, atol=1e-7):
            return False
    return True
