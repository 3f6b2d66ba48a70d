"""What each rank takes from its own node, and all must have in common.

Ranks that differ in these may issue collectives of other sizes, which NCCL answers with a hang or
with garbage.
"""

import os
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version

from shoal.engine.errors import SetupError
from shoal.worker.devices.availability import is_switched_on
from shoal.worker.loading import files
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.fingerprint import digest_of
from shoal.worker.ranks.rank import Rank

Choices = Mapping[str, str]


def installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def of_installation(device: str) -> Choices:
    on_gpu = device == "cuda"
    packages = ["shoal-serve", "torch", "transformers", *["triton"] * on_gpu]
    choices = {f"the version of {name}": installed(name) for name in packages}
    if on_gpu:
        for name in "SHOAL_CUDA_GRAPHS", "SHOAL_ONE_SHOT_SUM":
            choices[name] = "on" if is_switched_on(name) else "off"
        for name in "NCCL_ALGO", "NCCL_PROTO":
            choices[name] = os.environ.get(name) or "unset"
    return choices


def of_files(checkpoint: Checkpoint) -> Choices:
    config = checkpoint.folder and (checkpoint.folder / files.CONFIG).read_bytes()
    return {f"the digest of the model's {files.CONFIG}": digest_of(config)}


def of_rank(rank: Rank) -> Choices:
    return {
        "how the model runs": rank.blueprint.name,
        "the kernels, which SHOAL_KERNELS can set": rank.kernels.name,
        "the dtype": f"{rank.kernels.dtype} with {rank.kernels.activation_dtype} activations",
    }


def require_same(ranks: Sequence[Choices]) -> None:
    for index, other in enumerate(ranks):
        for name, ours in ranks[0].items():
            if (theirs := other.get(name, "nothing")) != ours:
                raise SetupError(
                    f"the ranks differ in {name}: rank 0 has {ours}, and rank {index} has "
                    f"{theirs}; make their nodes alike"
                )
