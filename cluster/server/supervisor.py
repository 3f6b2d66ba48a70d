"""What `shoal serve` does: start the server, show what it says, and stop it on a signal."""

import asyncio
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Awaitable
from contextlib import redirect_stdout, suppress
from typing import TextIO

from shoal.cluster.background import in_background, until
from shoal.cluster.config.model import Config
from shoal.cluster.server import banner, preflight
from shoal.cluster.server.ray_session import RaySession
from shoal.cluster.sharing.survey import Survey
from shoal.cluster.terminal import printable
from shoal.cluster.transport import console
from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.listener import Listener
from shoal.engine.errors import SetupError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_AFTER_DRAIN_S = 6.0
_WITHDRAW_S = 60.0
_STILL_STARTING_S = 30.0


def run_server(config: Config) -> None:
    """Serve until a signal comes. Raises `SetupError` if the server cannot start."""
    # A joined cluster's proxies may be running already, and rightly hold the ports.
    may_be_taken = config.ray_address is not None and config.ingress == "proxy"
    output = sys.stdout
    # Ray prints a page there for each process that dies, and it is for request lines alone.
    with (
        preflight.chosen_ports(config, may_be_taken=may_be_taken) as config,
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),
        preflight.reserve_ports(config),
    ):
        asyncio.run(_supervise(config, output))


async def _supervise(config: Config, output: TextIO) -> None:
    await _Supervisor(config, output).run()


class _Supervisor:
    def __init__(self, config: Config, output: TextIO) -> None:
        self._config = config
        self._out, self._err = _Printer(output), _Printer(sys.stderr)
        self._gateways: set[Channel] = set()
        self._signals: asyncio.Queue[int] = asyncio.Queue()
        self._healthy: asyncio.Future[console.GatewayHealthy | console.ModelsSettled] = (
            asyncio.Future()
        )

    async def run(self) -> None:
        self._catch_signals()
        session = RaySession(self._config)
        survey = Survey() if self._config.models else None
        serving = asyncio.create_task(self._serve(session, survey))
        signalled = asyncio.create_task(self._signals.get())
        try:
            await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            serving.cancel()
            await self._until_next_signal(self._drain(signalled.result()))
        finally:
            signalled.cancel()
            if survey:
                survey.close()
            try:
                await self._until_next_signal(in_background(session.withdraw), _WITHDRAW_S)
            finally:
                session.stop_node()
                self._out.flush()
                self._err.flush()

    def _catch_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                loop.add_signal_handler(number, self._signals.put_nowait, number)

    async def _serve(self, session: RaySession, survey: Survey | None) -> None:
        started_at = time.monotonic()
        config = await in_background(lambda: preflight.read_files(self._config))
        host = await in_background(session.connect)
        self._catch_signals()  # again, since Ray has made SIGTERM print a stack trace
        lineup = None
        if survey:
            lineup, unused_gpu = await in_background(lambda: session.line_up(config, survey))
        else:
            config, unused_gpu = await in_background(lambda: session.find_room(config))
            config = await in_background(lambda: _with_commits(config))
        for warning in filter(None, (unused_gpu, banner.exposure_warning(config))):
            self._say(f"WARNING: {warning}")
        logs = f"; Ray's logs are in {session.log_folder}" if session.log_folder else ""
        self._say(f"starting {', '.join(each.model for each in config.each_model())}{logs}")
        listener = Listener(host, self._on_connect)
        await in_background(lambda: session.deploy(config, listener.endpoint, lineup))

        noted_at = time.monotonic()
        while not self._healthy.done():
            await asyncio.wait([self._healthy], timeout=2)
            session.check()
            if not self._healthy.done():
                await in_background(session.is_running)
                if time.monotonic() - noted_at > _STILL_STARTING_S:
                    noted_at = time.monotonic()
                    self._say("still starting; `shoal status` shows what it waits for")
        healthy = self._healthy.result()
        while config.ingress == "proxy" and not await in_background(session.is_running):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        self._say(f"ready in {time.monotonic() - started_at:.0f} s")
        self._err.write(banner.calls_to_copy(config, healthy))
        while True:
            await asyncio.sleep(0.5)
            if news := session.check():
                self._say(f"WARNING: {news}")

    async def _drain(self, number: int) -> None:
        timeout_s = 0.0 if number == signal.SIGINT else self._config.drain_timeout_s
        self._say(f"stopping; open requests have {timeout_s:g} s" if timeout_s else "stopping")
        for gateway in self._gateways:
            gateway.send(console.Drain(timeout_s))
        await until(lambda: not self._gateways, timeout_s + _AFTER_DRAIN_S, look_s=0.02)

    async def _until_next_signal(
        self, work: Awaitable[None], timeout_s: float | None = None
    ) -> None:
        """A second Ctrl-C gives up waiting."""
        tasks = [asyncio.ensure_future(work), asyncio.create_task(self._signals.get())]
        await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()

    def _on_connect(self, channel: Channel) -> None:
        channel.receive(
            console.ToConsole,
            lambda message: self._handle(channel, message),
            lambda: self._gateways.discard(channel),
        )

    def _handle(self, channel: Channel, message: console.ToConsole) -> None:
        match message:
            case console.RequestLine():
                self._out.write(message.text)
            case console.Notice():
                self._say(message.text)
            case console.GatewayUp():
                self._gateways.add(channel)
            case console.Drained():
                self._gateways.discard(channel)
            case console.ModelsSettled() if all(model.fault for model in message.models):
                faults = " ".join(f"[{model.name}] {model.fault}" for model in message.models)
                self._handle(channel, console.StartFailed(f"no model could be loaded: {faults}"))
            case console.GatewayHealthy() | console.ModelsSettled() if not self._healthy.done():
                self._healthy.set_result(message)
            case console.StartFailed() if not self._healthy.done():
                self._healthy.set_exception(SetupError(message.reason))
            case console.StartFailed() if self._healthy.exception() is None:
                self._say(f"a replacement could not start: {message.reason}")

    def _say(self, text: str) -> None:
        self._err.write(f"shoal: {printable(text)}")


class _Printer:
    """Writes on a thread of its own, so that a full pipe loses lines but blocks no signal."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._lines: queue.Queue[str] = queue.Queue(10_000)
        threading.Thread(target=self._run, daemon=True).start()

    def write(self, line: str) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def flush(self) -> None:
        deadline = time.monotonic() + 1
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.01)

    def _run(self) -> None:
        while True:
            data = f"{self._lines.get()}\n".encode(errors="backslashreplace")
            with suppress(OSError, ValueError):  # closed; the file's own lock is never taken
                while data:
                    data = data[os.write(self._file.fileno(), data) :]
            self._lines.task_done()


def _with_commits(config: Config) -> Config:
    """What runs on this machine is downloaded here, where the Hub's progress bars can be seen."""
    from shoal.worker.loading.commits import with_commits

    return with_commits(config, fetch=config.ray_address is None)
