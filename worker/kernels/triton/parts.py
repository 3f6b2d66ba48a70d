"""The parts of the Triton back end that are checked one by one, and what stands in for each."""

from typing import NamedTuple, get_args

from shoal.worker.formats.grouped import Code, Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import WeightFormat


class Replacement(NamedTuple):
    name: str = "plain torch"
    repeatable: bool = False  # whether `deterministic` still holds with it
    capturable: bool = True


FLASH, SPLIT, FP8 = "FlashAttention-3", "split attention", "FP8 tensor cores"
_WAITING = Replacement(capturable=False)

PARTS = {
    FLASH: Replacement("Triton's attention", repeatable=True),
    SPLIT: Replacement("one program for each context", repeatable=True),
    "attention": _WAITING,
    "KV writes": _WAITING,
    "norms": Replacement(),
    "activations": Replacement(),
    FP8: Replacement("Triton's product", repeatable=True),
    **{f"{code} products": Replacement() for code in ("float", *get_args(Code))},
    "routing": Replacement(),
    "experts": _WAITING,
    "sums of experts": Replacement(),
    "adapters": _WAITING,
    "convolutions": _WAITING,
    "recurrences": _WAITING,
    "block copies": Replacement(repeatable=True),
    "sampling": Replacement(repeatable=True),
}


def product_part(stored: WeightFormat) -> str:
    if isinstance(stored, Grouped):
        return f"{stored.code} products"
    return "int8 products" if isinstance(stored, Int8) else "float products"
