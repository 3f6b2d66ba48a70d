"""One `shoal batch`, from its input to its summary."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing
from dataclasses import dataclass
from pathlib import Path

from shoal.cluster.batch.index import BatchIndex, open_index
from shoal.cluster.batch.output import ResultStream, open_output
from shoal.cluster.batch.results import tag_of
from shoal.cluster.batch.run import BatchRun, BatchTarget, SendingLimits
from shoal.cluster.config.model import Config
from shoal.cluster.terminal import complain, progress_bar
from shoal.engine.errors import Unavailable

SOME_FAILED = 1
UNFINISHED = 75  # EX_TEMPFAIL, which tells a scheduler to try again


@dataclass(frozen=True)
class BatchJob:
    """Its methods return the exit status."""

    source: Path
    output: Path | None
    retry_failed: bool
    limits: SendingLimits

    def run_in_process(self, config: Config) -> int:
        with open_index(self.source) as index, open_output(self.output, index) as output:
            output.resume(tag_of(config.model), self.retry_failed)
            if index.num_results < index.num_lines:
                from shoal.cluster.batch.local import LocalTarget  # it imports torch

                with closing(LocalTarget(config)) as target:
                    asyncio.run(self._send(target, index, output))
            return self._conclude(index, output)

    def run_against(self, connect: Callable[[], AbstractAsyncContextManager[BatchTarget]]) -> int:
        async def find_model() -> str:
            async with connect() as target:
                return target.model

        async def send(index: BatchIndex, output: ResultStream) -> None:
            async with connect() as target:
                await self._send(target, index, output)

        try:
            model = asyncio.run(find_model())  # first, as a large input takes long to read
            with open_index(self.source) as index, open_output(self.output, index) as output:
                output.resume(tag_of(model), self.retry_failed)
                asyncio.run(send(index, output))
                return self._conclude(index, output)
        except Unavailable as error:
            complain(str(error))
            return UNFINISHED

    async def _send(self, target: BatchTarget, index: BatchIndex, output: ResultStream) -> None:
        if done := index.num_results:
            complain(f"{done} of {index.num_lines} lines were done by an earlier run")
        # Results on the same terminal show the progress themselves, and a bar would garble them.
        with progress_bar(hidden=self.output is None and sys.stdout.isatty()) as progress:
            bar = progress.add_task("Running", total=index.num_lines, completed=done)
            try:
                await BatchRun(target, output, lambda: progress.advance(bar), self.limits).run(
                    index
                )
            except Unavailable as error:
                complain(str(error))

    def _conclude(self, index: BatchIndex, output: ResultStream) -> int:
        done, failed = index.num_results, index.num_failed
        summary = f"{done - failed} of {index.num_lines} lines succeeded"
        summary += f", {failed} failed" if failed else ""
        if done < index.num_lines:
            advice = "; run the same command again to go on" if self.output else ""
            complain(f"{summary}, {index.num_lines - done} got no answer{advice}")
            return UNFINISHED
        output.finish()
        complain(summary)
        return SOME_FAILED if failed else 0
