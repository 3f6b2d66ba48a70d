"""A rank tries each fast part before it trusts it, and keeps a record of what it found."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

logger = logging.getLogger("shoal")


@dataclass(frozen=True, slots=True)
class Check:
    name: str  # of the part, such as "attention" or "CUDA graphs"
    fault: str | None = None
    replacement: str | None = None  # what runs in place of a part with a fault


@dataclass(slots=True)
class Checks:
    made: list[Check] = field(default_factory=list)

    def passes(self, name: str, trial: Callable[[], object], replacement: str) -> bool:
        """`trial` raises if the part is wrong. A device that has faulted can run nothing else."""
        try:
            trial()
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            return self.record(name, str(error) or type(error).__name__, replacement)
        return self.record(name)

    def record(self, name: str, fault: str | None = None, replacement: str | None = None) -> bool:
        """Returns whether the part passed. Of one that is tried twice, the later verdict counts."""
        check = Check(name)
        if fault:
            check = Check(name, " ".join(fault.split())[:300], replacement)
            logger.warning("%s failed its check, so %s is used: %s", name, replacement, check.fault)
        self.made[:] = {each.name: each for each in (*self.made, check)}.values()
        return not fault
