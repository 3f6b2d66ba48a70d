"""An engine for callers in this process: it starts requests and routes events to their handles."""

import itertools
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any

from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.decoding.assistant import Assistant
from shoal.engine.decoding.generation import Hooks, Prompt
from shoal.engine.errors import InvalidRequest, Overloaded, Unavailable
from shoal.engine.images.placed import PlacedImage
from shoal.engine.messages import Event, Request
from shoal.engine.options.model import Options
from shoal.engine.pooling.marks import TextMarks
from shoal.engine.scheduling.policies import SchedulingPolicy
from shoal.engine.settings import EngineSettings
from shoal.worker.adapters.sources import split_adapter
from shoal.worker.llm.adapters import NamedAdapters
from shoal.worker.llm.handle import Choice, Handle, Result
from shoal.worker.llm.live_weights import LiveWeights
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.startup import load_assistant, start_engine

MAX_OPEN_REQUESTS = 65536

logger = logging.getLogger("shoal")


class LocalEngine:
    def __init__(self, settings: EngineSettings, policy: SchedulingPolicy | None) -> None:
        settings, own_adapter = split_adapter(settings)
        self._settings = settings
        self._handles: dict[str, Handle] = {}
        self._ids = itertools.count()
        self._assistant_lock = threading.Lock()
        self._assistants: weakref.WeakKeyDictionary[Any, Assistant] = weakref.WeakKeyDictionary()
        self._early_exits: dict[int, Checkpoint] = {}
        self.running = start_engine(
            settings, _router(self._handles), progress=logger.info, policy=policy
        )
        self.weights = LiveWeights(self.running)
        # Nothing on the engine's thread refers to this object, so dropping it stops the engine.
        self.close = weakref.finalize(self, self.weights.close)
        self.adapters = NamedAdapters(self.running, self.weights)
        try:
            self.adapters.load_at_start(settings.adapters, own_adapter)
        except BaseException:
            self.close()
            raise

    def start(
        self,
        prompt_ids: list[int],
        options: Options,
        hooks: Hooks,
        prompts: list[Prompt] | None = None,
        on_done: Callable[[Handle], object] | None = None,
        opens_text: bool = False,
        reply_plan: ReplyPlan | None = None,
        images: tuple[PlacedImage, ...] = (),
        pooling: TextMarks | None = None,
    ) -> Handle:
        if not self.close.alive:
            raise Unavailable("this LLM is closed")
        if self.running.loop.is_current_thread:
            raise InvalidRequest("a processor or criterion cannot call the LLM that runs it")
        if len(self._handles) >= MAX_OPEN_REQUESTS:
            raise Overloaded(f"{MAX_OPEN_REQUESTS} requests are open; wait for some to finish")
        request_id = str(next(self._ids))
        request = Request(
            request_id,
            prompt_ids,
            options,
            opens_text=opens_text,
            reply_plan=reply_plan,
            adapter=hooks.adapter,
            images=images,
            pooling=pooling,
        )
        gate = self.weights.gate
        gate.enter()
        try:
            if self.weights.is_asleep:
                raise Unavailable("this LLM is asleep; call wake() first")
            loop = self.running.loop
            job = loop.factory.prepare(request, prompts, hooks)
        except BaseException:
            gate.leave()
            raise
        choices = [Choice(i) for i in range(options.num_choices * len(prompts or [None]))]

        def forget(handle: Handle, still_running: bool) -> None:
            del self._handles[request_id]
            if still_running:
                loop.cancel(request_id)
            gate.leave()
            if on_done:
                on_done(handle)

        self._handles[request_id] = handle = Handle(
            job, Result(prompt_ids, choices, options.seed), forget
        )
        try:
            loop.submit(job)
        except Unavailable:
            handle.cancel()
            raise
        return handle

    def forget_assistants(self) -> None:
        """Those made on request may be copies of weights that are about to change."""
        with self._assistant_lock:
            self._assistants.clear()
            self._early_exits.clear()

    def assistant(
        self, model: Any, early_exit: int | None, tokenizer: Any = None
    ) -> Assistant | None:
        """The assistant made of a transformers model, an `LLM`, or our own first layers."""
        target, threads = self.running.checkpoint, self.running.ranks.threads
        with self._assistant_lock:
            if model is None and early_exit:
                model = self._early_exits.setdefault(early_exit, target.with_layers(early_exit))
            if model is not None and model not in self._assistants:
                self._assistants[model] = load_assistant(
                    _checkpoint_of(model), target, self._settings, threads, tokenizer
                )
            return None if model is None else self._assistants[model]


def _checkpoint_of(model: Any) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    if isinstance(engine := getattr(model, "_engine", None), LocalEngine):
        return engine.running.checkpoint
    return Checkpoint.from_model(model)


def _router(handles: dict[str, Handle]) -> Callable[[list[Event]], None]:
    def route(events: list[Event]) -> None:
        for event in events:
            if handle := handles.get(event.request_id):
                handle._receive(event)

    return route
