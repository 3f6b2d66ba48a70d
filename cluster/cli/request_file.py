"""`shoal generate --input`: results in order, and a fault confined to its line."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, nullcontext
from pathlib import Path
from typing import Any

from rich.progress import Progress

from shoal.cluster.cli.answers import as_record
from shoal.cluster.cli.defaults import ECHOED, Additions
from shoal.cluster.cli.flags import STATUS_TIMEOUT_S
from shoal.cluster.client import AsyncClient
from shoal.cluster.terminal import complain, progress_bar, to_json
from shoal.engine.errors import InvalidRequest, Overloaded, ShoalError, Unavailable

_RETRY_PAUSES_S = (0.5, 1, 2, 4, 8, 16, 32)  # while the server's queue is full
_MOST_AHEAD = 4096  # results that may wait in memory behind a slow one


async def run_requests(
    records: Sequence[tuple[int, Any]],
    defaults: Additions,
    concurrency: int,
    connection: Mapping[str, Any],
    output: Path | None,
) -> None:
    """Write one result per record. Afterwards, raise if any of them failed."""
    failures = 0
    # Results on the same terminal show the progress themselves, and a bar would garble them.
    progress = progress_bar(hidden=output is None and sys.stdout.isatty())
    async with AsyncClient(**connection) as client:
        await client.status(timeout=STATUS_TIMEOUT_S)  # before the output is overwritten
        results = _results(client, records, defaults, concurrency, progress)
        with output.open("w", encoding="utf-8") if output else nullcontext() as file, progress:
            async with aclosing(results):
                async for result in results:
                    print(to_json(result), file=file, flush=True)
                    if "error" in result:
                        failures += 1
                        complain(f"line {result['line']}: {result['error']}")
    if failures:
        raise ShoalError(f"{failures} of {len(records)} requests failed")


async def _results(
    client: AsyncClient,
    records: Sequence[tuple[int, Any]],
    defaults: Additions,
    concurrency: int,
    progress: Progress,
) -> AsyncGenerator[dict[str, Any], None]:
    slots, bar = asyncio.Semaphore(concurrency), progress.add_task("Generating", total=len(records))

    async def answer(line: int, record: object) -> dict[str, Any]:
        echo = {k: record[k] for k in ECHOED if k in record} if isinstance(record, dict) else {}
        async with slots:
            result = await _answer(client, record, defaults)
        progress.advance(bar)
        return {"line": line, **echo, **result}

    pending: deque[asyncio.Task[dict[str, Any]]] = deque()
    try:
        for line, record in records:
            pending.append(asyncio.create_task(answer(line, record)))
            if len(pending) >= concurrency + _MOST_AHEAD:
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def _answer(client: AsyncClient, record: object, defaults: Additions) -> dict[str, Any]:
    if isinstance(record, ValueError):
        return {"error": str(record), "code": InvalidRequest.code}
    try:
        arguments = defaults.arguments(record)
        for pause_s in _RETRY_PAUSES_S:
            try:
                return as_record(await client.generate(**arguments))
            except Overloaded:
                await asyncio.sleep(pause_s)
        return as_record(await client.generate(**arguments))
    except ShoalError as error:
        if isinstance(error, Unavailable):  # if the server is gone, this raises and ends the run
            await client.status(timeout=STATUS_TIMEOUT_S)
        return {"error": str(error), "code": error.code}
