"""Running a model: loading, sharding, kernels, ranks and the in-process `LLM`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.worker.llm.model import LLM

__all__ = ["LLM"]


def __getattr__(name: str) -> object:
    # On demand, so that the gateway can import `shoal.worker.loading.hub` without loading torch.
    if name == "LLM":
        from shoal.worker.llm.model import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
