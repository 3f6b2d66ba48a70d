"""`LLM`: a continuously batched model in this process, with no Ray."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import torch
from pydantic import ValidationError

from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.images.placed import PlacedImage
from shoal.engine.messages import EngineStats
from shoal.engine.options.defaults import Defaults
from shoal.engine.options.model import Options, describe, with_stop_merged
from shoal.engine.pooling.call import Vectors
from shoal.engine.scheduling.policies import SchedulingPolicy
from shoal.engine.settings import EngineSettings
from shoal.worker.llm.batch import run_prompts
from shoal.worker.llm.chats import ChatKeywords, Chats, ChatSettings, take
from shoal.worker.llm.generate.arguments import config_options, plain, take_hooks
from shoal.worker.llm.generate.call import GenerateCall
from shoal.worker.llm.generate.internals import Internals
from shoal.worker.llm.handle import Handle
from shoal.worker.llm.live_weights import NewWeights
from shoal.worker.llm.local_engine import LocalEngine
from shoal.worker.llm.pipelines import join_pipelines
from shoal.worker.llm.pooled import PooledCalls, Ranked
from shoal.worker.llm.pretrained import engine_arguments, read_arguments
from shoal.worker.llm.stand_in import ModelStandIn
from shoal.worker.vision.families import image_markup

if TYPE_CHECKING:
    from transformers import GenerationConfig

# Text, token ids or chat messages.
PromptLike = str | Sequence[int] | torch.Tensor | Sequence[Mapping[str, Any]]


class LLM(ModelStandIn):
    """`model` is a Hub name or a folder. `settings` are `shoal serve`'s engine settings.

    Every method is thread-safe, and all calls share one batch.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        scheduler: str | SchedulingPolicy = "fifo",
        **settings: Any,
    ) -> None:
        if isinstance(scheduler, str):
            settings["scheduler"] = scheduler
        elif not isinstance(scheduler, SchedulingPolicy):
            raise SetupError("scheduler: give a policy's name, or an instance of SchedulingPolicy")
        for name in ("dtype", "device"):  # torch.bfloat16 and "cuda:0" are fine too
            if name in settings:
                settings[name] = str(settings[name]).removeprefix("torch.").removesuffix(":0")
        try:
            of_chats = ChatSettings.model_validate(take(ChatSettings, settings))
            settings.setdefault("target_gap_s", "off")  # a batch has no use for smooth streams
            parsed = EngineSettings(model=os.fspath(model), **settings)
        except ValidationError as error:
            raise SetupError(describe(error)) from None
        self._engine = LocalEngine(parsed, None if isinstance(scheduler, str) else scheduler)
        checkpoint, ranks = self._engine.running.checkpoint, self._engine.running.ranks
        self._follow_ranks()
        self._pooled = PooledCalls(self._engine)
        # After an update, the first folder may be gone.
        config, weights = checkpoint.config, self._engine.weights
        self._chats = Chats(
            of_chats,
            lambda tokenizer: image_markup(config, weights.checkpoint.folder, parsed, tokenizer),
        )
        self.config = checkpoint.config
        self.generation_config = checkpoint.generation_config
        self.tokenizer = checkpoint.tokenizer
        self.device, self.dtype = ranks.device, ranks.dtype
        self.name_or_path = parsed.model
        join_pipelines()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        generation_config: "GenerationConfig | None" = None,
        **kwargs: Any,
    ) -> Self:
        """Takes the arguments of transformers' `from_pretrained` beside the engine's settings."""
        arguments, access = read_arguments(kwargs)
        with access.applied():
            llm = cls(**engine_arguments(os.fspath(pretrained_model_name_or_path), arguments))
        if generation_config is not None:
            llm.generation_config = generation_config
        return llm

    def generate(
        self,
        inputs: torch.Tensor | None = None,
        generation_config: "GenerationConfig | None" = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        synced_gpus: bool | None = None,
        assistant_model: Any = None,
        streamer: Any = None,
        negative_prompt_ids: torch.Tensor | None = None,
        negative_prompt_attention_mask: torch.Tensor | None = None,
        custom_generate: Any = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate()`, with its arguments and its return types."""
        if inputs is not None and kwargs.get("input_ids") is not None:
            raise InvalidRequest("pass inputs or input_ids, not both")
        arguments = kwargs | {
            "input_ids": kwargs.get("input_ids") if inputs is None else inputs,
            "logits_processor": logits_processor,
            "stopping_criteria": stopping_criteria,
            "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn,
            "synced_gpus": synced_gpus,
            "assistant_model": assistant_model,
            "negative_prompt_ids": negative_prompt_ids,
            "negative_prompt_attention_mask": negative_prompt_attention_mask,
            "custom_generate": custom_generate,
        }
        call = GenerateCall(self._engine, self.generation_config, generation_config, arguments)
        return call.run(streamer, self._internals)

    def submit(self, prompt: PromptLike, **options: Any) -> Handle:
        """Start one request and return at once. It is greedy unless told or defaulted otherwise."""
        return self._submit(prompt, options)

    def generate_batch(
        self,
        prompts: Iterable[PromptLike | Mapping[str, Any]],
        *,
        progress_bar: bool = True,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """One `Result` for each prompt, in order.

        An item may be a dict of "prompt" or "messages" and its own options, which beat `options`.
        The first failure is raised, or with `return_exceptions` it stands in its result's place.
        """
        return run_prompts(self._submit, prompts, options, progress_bar, return_exceptions)

    def embed(
        self,
        texts: str | Iterable[str] | Iterable[Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Vectors:
        """A float32 array with a row for each text, or one vector for a lone string."""
        return self._pooled.embed(
            texts, prompt_name=prompt_name, prompt=prompt, dimensions=dimensions, truncate=truncate
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """Each document with its index and its relevance score, best first."""
        return self._pooled.rerank(
            query, documents, top_n=top_n, prompt_name=prompt_name, prompt=prompt, truncate=truncate
        )

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Let calls choose a LoRA adapter as `adapter=name`. It replaces any of that name."""
        self._engine.adapters.load(name, source)

    def unload_adapter(self, name: str) -> None:
        """Requests that are open end with it."""
        self._engine.adapters.unload(name)

    @property
    def adapters(self) -> dict[str, str]:
        """The digest of each adapter that is loaded, by name."""
        return {name: each.digest for name, each in self._engine.adapters.by_name.items()}

    def update_weights(self, weights: NewWeights) -> None:
        """Take the weights of a folder or a Hub name, or a trainer's (name, tensor) pairs.

        Open requests first end on the old ones. A bad update raises `SetupError`, and changes
        nothing. While the model sleeps, the weights are kept for `wake`.
        """
        with self._changing():
            self._engine.weights.update(weights)

    def sleep(self) -> None:
        """Let the open requests end, and free the weights and the KV pool on every rank."""
        with self._changing():
            self._engine.weights.sleep()

    def wake(self) -> None:
        """Load the latest weights again, with a pool that suits the memory that is free now."""
        with self._changing():
            self._engine.weights.wake()

    def stats(self) -> EngineStats:
        """Blocks, queue lengths and counters, as of the last step."""
        return self._engine.running.loop.stats()

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """The bytes of the weights, on all ranks."""
        return sum(use.weights for use in self._engine.running.ranks.memory_plan.usage)

    def close(self) -> None:
        """Fail the open requests and end the ranks."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._engine.forget_assistants()
        self._follow_ranks()  # which drops transformers' own copy of the model
        try:
            yield
        finally:
            self._engine.forget_assistants()
            self._follow_ranks()

    def _follow_ranks(self) -> None:
        ranks = self._engine.running.ranks
        self._internals = Internals(ranks.checkpoint, ranks.device, ranks.dtype)
        self.system_fingerprint = str(ranks.fingerprint.with_adapter(self._engine.adapters.own))
        self.kernels, self.checks = ranks.kernels_name, ranks.checks

    def _submit(self, prompt: PromptLike, given: Mapping[str, Any], on_done: Any = None) -> Handle:
        self._engine.running.checkpoint.form.check(Options())  # a model may generate nothing
        values = dict(given)
        defaults = self._defaults(values.pop("generation_config", None))
        hooks, keywords = take_hooks(values, self._engine), take(ChatKeywords, values)
        asked = Options.parse(with_stop_merged(plain(values)))
        read, plan = self._read_prompt(prompt), None
        images: tuple[PlacedImage, ...] = ()
        is_chat = any(isinstance(item, Mapping) for item in read[:1])
        if is_chat:
            end_ids = defaults.fill(Options()).eos_token_id or []
            read, plan, images = self._chats.prompt(self.tokenizer, end_ids, read, keywords)
        else:
            budget = ["thinking_token_budget"] * (asked.thinking_token_budget is not None)
            for name in (*keywords, *budget):
                raise InvalidRequest(f"{name}: it needs messages, not a prompt")
        own_length = self._engine.running.checkpoint.form.own_length(len(read))
        options = defaults.fill(asked, own_length, must_call=bool(plan and plan.must_call))
        options = options.seeded(lambda: secrets.randbits(63))
        return self._engine.start(
            read,
            options,
            hooks,
            on_done=on_done,
            opens_text=is_chat,
            reply_plan=plan,
            images=images,
        )

    def _defaults(self, given: "GenerationConfig | None") -> Defaults:
        own, vocab_size = self.generation_config, self._engine.running.ranks.vocab_size
        passed = Options.parse(config_options(given, own, vocab_size) if given else {})
        return Defaults.of(passed, config_options(own, own, vocab_size), self.tokenizer, vocab_size)

    def _read_prompt(self, prompt: Any) -> list[Any]:
        """Its token ids, or its messages."""
        if hasattr(prompt, "tolist"):
            prompt = (prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt).tolist()
        is_list = isinstance(prompt, list | tuple)
        if is_list and all(isinstance(token_id, Integral) for token_id in prompt):
            return [int(token_id) for token_id in prompt]
        is_chat = is_list and all(isinstance(message, Mapping) for message in prompt)
        if not is_chat and not isinstance(prompt, str):
            raise InvalidRequest("a prompt is a string, a list of token ids or a list of messages")
        if self.tokenizer is None:
            raise InvalidRequest("this checkpoint has no tokenizer, so a prompt must be token ids")
        try:
            return list(prompt if is_chat else self.tokenizer(prompt)["input_ids"])
        except Exception as error:
            raise InvalidRequest(f"cannot tokenize the prompt: {error!s:.300}") from error
