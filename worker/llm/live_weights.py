"""Gives an engine in this process new weights, and lends its memory to a trainer."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from shoal.engine.errors import InvalidRequest, SetupError, Unavailable
from shoal.worker.llm.gate import Gate
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.fingerprint import FilesChanged
from shoal.worker.ranks.group import RankGroup
from shoal.worker.startup import RunningEngine
from shoal.worker.updates.examination import examine, locate

NewWeights = str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class LiveWeights:
    def __init__(self, engine: RunningEngine) -> None:
        self.checkpoint = engine.checkpoint  # what it runs, or will run once it is awake
        self.is_asleep = False
        self.gate = Gate()
        self._engine = engine
        self._one_change = threading.Lock()

    def update(self, weights: NewWeights) -> None:
        with self._turn():
            new, old = self._checkpoint_of(weights), self.checkpoint
            if self.is_asleep:
                self.checkpoint = new
                return
            with self.gate.shut():
                try:
                    self._load(new)
                except BaseException:
                    with suppress(SetupError):  # it then stays asleep
                        self._load(old)
                    raise

    def sleep(self) -> None:
        with self._turn():
            if self.is_asleep:
                return
            self._keep_own_copy()
            with self.gate.shut():
                self._stop()
                self._engine.ranks.unload()

    def wake(self) -> None:
        with self._turn():
            if self.is_asleep:
                with self.gate.shut():
                    self._load(self.checkpoint)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """The weights stay as they are meanwhile."""
        with self._turn():
            if self.is_asleep:
                raise Unavailable("this LLM is asleep; call wake() first")
            yield

    def close(self) -> None:
        self._engine.close()
        self.checkpoint.remove_copies()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._engine.loop.is_current_thread:
            raise InvalidRequest("a processor or criterion cannot call the LLM that runs it")
        with self._one_change:
            if self._engine.is_closed:
                raise Unavailable("this LLM is closed")
            try:
                yield
            except (OSError, SafetensorError) as error:
                raise SetupError(
                    f"the weights could not be copied to a temporary folder (TMPDIR): {error}"
                ) from None

    def _checkpoint_of(self, weights: NewWeights) -> Checkpoint:
        settings = self._engine.ranks.settings
        if isinstance(weights, str | os.PathLike):
            new = self.checkpoint.with_copy_of(
                locate(os.fspath(weights), self.checkpoint, settings)
            )
        elif isinstance(weights, Iterable):
            from shoal.worker.updates.tensors import with_tensors  # it imports models, slowly

            pairs = weights.items() if isinstance(weights, Mapping) else weights
            new = with_tensors(self.checkpoint, pairs)
        else:
            raise SetupError(f"give a folder or (name, tensor) pairs, not {type(weights).__name__}")
        examine(new, settings)
        return new

    def _keep_own_copy(self) -> None:
        """The trainer that borrows the memory may well save over the model's folder."""
        checkpoint = self.checkpoint
        is_users = Path(self._engine.ranks.settings.model).expanduser().is_dir()
        if checkpoint.folder and is_users and checkpoint.new_weights is None:
            with suppress(FilesChanged):  # it has already, and an update is due
                checkpoint.check_unchanged()
                self.checkpoint = checkpoint.with_copy_of(checkpoint.folder, is_same=True)

    def _stop(self) -> None:
        self.is_asleep = True
        self._engine.pause()

    def _load(self, checkpoint: Checkpoint) -> None:
        engine = self._engine
        checkpoint.check_unchanged()
        self._stop()
        if engine.ranks.is_closed:  # a load that failed has ended the followers
            engine.ranks = RankGroup(engine.ranks.settings, checkpoint)
        else:
            engine.ranks.load(checkpoint)
        engine.resume()
        self.checkpoint, self.is_asleep = checkpoint, False
