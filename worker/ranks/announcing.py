"""What a start tells the operator: the dtype, the checks and the memory plan."""

import logging
from collections.abc import Callable

from shoal.engine.cache.memory_plan import format_size
from shoal.engine.settings import EngineSettings
from shoal.worker.checks import Check
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.models import decide
from shoal.worker.ranks.rank import Rank
from shoal.worker.ranks.starting import RankStart, replaced

logger = logging.getLogger("shoal")


def dtype_note(asked: EngineSettings, used: EngineSettings, checkpoint: Checkpoint) -> str | None:
    on_cpu = decide(asked.model_copy(update={"device": "cpu"}), checkpoint.config)
    if on_cpu.dtype == used.dtype:
        return None
    return f"the checkpoint runs in {used.dtype}, for speed; set dtype to {on_cpu.dtype} to keep it"


def announce_start(start: RankStart, progress: Callable[[str], object]) -> None:
    rank = start.rank
    _announce_checks(start.checks, progress)
    if rank.unused_note:
        logger.warning("%s", rank.unused_note)
    for line in (*rank.blueprint.notes, *rank.memory_plan.notes, *_memory_lines(rank)):
        progress(line)


def _announce_checks(checks: list[list[Check]], progress: Callable[[str], object]) -> None:
    """Rank 0 has already warned of its own faults."""
    for rank, own in enumerate(checks):
        for check in own:
            if rank and check.fault:
                logger.warning(
                    "%s failed its check on rank %d, so %s is used: %s",
                    *(check.name, rank, check.replacement, check.fault),
                )
    failed = replaced(checks)
    if passed := [check.name for check in checks[0] if check.name not in failed]:
        progress(f"passed its checks: {', '.join(passed)}")


def _memory_lines(rank: Rank) -> list[str]:
    plan, capacity = rank.memory_plan, rank.capacity
    return [
        *(
            f"rank {index}: {format_size(usage.weights)} of weights, {format_size(usage.kv)} of "
            f"KV, {format_size(usage.working)} of working memory; "
            f"memory budget {format_size(budget)}"
            for index, (usage, budget) in enumerate(zip(plan.usage, plan.budgets, strict=True))
        ),
        f"{capacity.num_blocks} blocks of {capacity.block_size} tokens, "
        f"{capacity.max_batch_tokens} tokens a step, max_model_len {capacity.max_model_len}",
    ]
