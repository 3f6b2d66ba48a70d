"""What runs next: options, block pool, scheduler and decoding. Importing it loads no torch."""

from shoal.engine.scheduling.policies import SchedulingPolicy
from shoal.engine.scheduling.sequence import Ticket

__all__ = ["SchedulingPolicy", "Ticket"]
