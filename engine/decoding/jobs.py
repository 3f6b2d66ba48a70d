"""Makes a job of a request: validates it, compiles what it needs and picks its strategy."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from shoal.engine.decoding.assistant import Assistant
from shoal.engine.decoding.beams import BeamSearch
from shoal.engine.decoding.choices import Choices
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.drafting.head_passes import HeadPasses
from shoal.engine.decoding.generation import Generation, Hooks, Prompt
from shoal.engine.decoding.lockstep import LockStep
from shoal.engine.decoding.shaping import Shaping
from shoal.engine.decoding.tasks import Job, Steps
from shoal.engine.errors import InvalidRequest
from shoal.engine.images.checks import check_images
from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from shoal.engine.options.traits import NeedsTokenizer
from shoal.engine.options.validation import check_options, check_token_ids, output_limit
from shoal.engine.plugins import Registry
from shoal.engine.pooling.strategy import PoolingJobs
from shoal.engine.prompt_forms import CONTINUED, PromptForm
from shoal.engine.runner import Runner
from shoal.engine.sampling.biases import OnlyTokens
from shoal.engine.sampling.edits import bit_mask, id_array
from shoal.engine.sampling.grammar import GrammarCompiler
from shoal.engine.sampling.pipeline import Processor
from shoal.engine.scheduling.sequence import Ticket
from shoal.engine.text.detokenizer import Detokenizer, TokenDecoder
from shoal.engine.text.stop_pattern import StopPattern
from shoal.engine.text.stopping import named_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class JobFactory:
    """Thread-safe. The slow parts of a request happen here, and not on the step loop."""

    def __init__(
        self,
        runner: Runner,
        device: torch.device,
        tokenizer: "PreTrainedTokenizerBase | None",
        processors: Registry,
        criteria: Registry,
        assistants: Mapping[str, Assistant],
        form: PromptForm = CONTINUED,
        governor: Governor | None = None,
        head: HeadPasses | None = None,
    ) -> None:
        self.vocabulary = None if tokenizer is None else TokenDecoder(tokenizer)
        self._grammars = (
            None if tokenizer is None else GrammarCompiler(tokenizer, runner.vocab_size)
        )
        self._runner = runner
        self._device = device
        self._form = form
        self._pooling = PoolingJobs(runner, form)
        self._processors = processors
        self._criteria = criteria
        self._assistants = assistants
        self._governor = governor
        self._head = head

    def prepare(
        self, request: Request, prompts: list[Prompt] | None = None, hooks: Hooks | None = None
    ) -> Job:
        """`prompts`, from a caller in this process, stand in for the request's one prompt."""
        if request.pooling:
            return self._pooling.prepare(request, request.pooling)
        self._check(request)
        options, hooks = _without_idle_stops(request.options), hooks or Hooks()
        if request.must_be_whole and hooks.criteria:
            raise InvalidRequest(
                "stop_strings and stopping_criteria cannot be used with structured output: "
                "they could break the document"
            )
        healing = None
        if prompts is None:
            prompt, healing = self._heal(self._prompt(request), options)
            prompts = [prompt]
        prompts = [self._complete(prompt, request) for prompt in prompts]
        shown_len = len(prompts[0].shown_ids)
        longest = max(len(ids) for p in prompts for ids in (p.token_ids, p.negative_ids or []))
        limit = output_limit(options, shown_len, longest, self._runner.capacity.max_model_len)
        eos_ids = options.eos_token_id or []
        stop_ids = {*(options.stop_token_ids or []), *([] if options.ignore_eos else eos_ids)}
        # A grammar and a healed token both account for every byte, a leading space included.
        opens_text = request.opens_text and not (options.structured_output or healing)
        shaping = self._shaping(request, [] if opens_text else prompts[0].token_ids)
        stop_pattern = StopPattern(options.stop_regex) if options.stop_regex else None
        now = time.monotonic()
        started_at = now - request.elapsed_s
        generation = Generation(
            prompts=prompts,
            options=options,
            hooks=hooks,
            seed=options.seeded(lambda: secrets.randbits(63)).seed or 0,
            max_new_tokens=limit,
            eos_ids=eos_ids,
            stop_ids=frozenset(stop_ids),
            stop_pattern=stop_pattern,
            named_in_stops=self._named_in_stops(options, stop_pattern),
            opens_text=opens_text,
            reading=shaping.reading,
            is_constrained=request.is_constrained,
            deadline=None if options.max_time is None else started_at + options.max_time,
            resume=request.resume,
            healed_chars=healing.num_chars if healing else 0,
            own_processors=self._own_processors(options, shown_len, healing, shaping),
            own_criteria=lambda: [self._criteria.build(c) for c in options.stopping_criteria or []],
            assistant=hooks.assistant or self._assistant(options),
            governor=self._governor,
            head=self._head,
            vocabulary=self.vocabulary,
            vocab_size=self._runner.vocab_size,
            device=self._device,
            asynchronous=self._runner.asynchronous,
            ops=self._runner.sampling_ops,
        )
        prompt_len = sum(len(p.inputs.attached_ids or p.token_ids) for p in prompts)
        width = generation.width * sum(1 + (prompt.negative_ids is not None) for prompt in prompts)
        ticket = Ticket(prompt_len, limit, options.priority or 0, request.share, width)
        job = Job(request.id, ticket, _strategy(generation), now, request.adapter)
        if generation.assistant and not isinstance(job.strategy, Choices):
            generation.assistant.report(job, "beams and batches in lock step check no drafts")
        return job

    def _check(self, request: Request) -> None:
        options, vocab_size = request.options, self._runner.vocab_size
        check_options(options, vocab_size, must_be_whole=request.must_be_whole)
        self._form.check(options)
        for name, _, _ in options.in_use(NeedsTokenizer):
            if self.vocabulary is None:
                raise InvalidRequest(f"{name} needs a tokenizer, and this checkpoint has none")
        if request.resume is not None and len(request.resume) != options.num_choices:
            raise InvalidRequest(
                f"resume needs one entry for each of {options.num_choices} choices"
            )
        for progress in request.resume or []:
            check_token_ids("resume", progress.token_ids, vocab_size)

    def _named_in_stops(self, options: Options, pattern: StopPattern | None) -> dict[int, str]:
        has_stops = options.stop_strings or options.stop_regex
        if not (has_stops and self.vocabulary) or options.skip_special_tokens is False:
            return {}
        return named_tokens(options, pattern, self.vocabulary.special_texts)

    def _prompt(self, request: Request) -> Prompt:
        inputs = self._form.inputs(request.prompt_ids, request.options)
        return Prompt(replace(inputs, images=request.images), inputs.token_ids, request.prompt_ids)

    def _complete(self, prompt: Prompt, request: Request) -> Prompt:
        """Check a prompt, and give it its adapter and the negative prompt that guidance needs."""
        options, inputs = request.options, replace(prompt.inputs, adapter=request.adapter)
        prompt = replace(prompt, inputs=inputs)
        attached, most = prompt.inputs.attached_ids, self._runner.capacity.max_attached_len
        if not prompt.token_ids or (most and not attached):
            raise InvalidRequest("the prompt is empty")
        if len(attached) > most:
            raise InvalidRequest(
                f"the prompt has {len(attached)} tokens, and this model's encoder takes "
                f"at most {most}; max_model_len and max_batch_tokens both bound that"
            )
        for token_ids in (prompt.token_ids, attached, prompt.negative_ids or []):
            check_token_ids("the prompt", token_ids, self._runner.vocab_size)
        check_images(inputs, options, self._runner.capacity)
        if options.guidance_scale in (None, 1):
            return replace(prompt, negative_ids=None)
        negative = prompt.negative_ids or options.negative_prompt_ids or prompt.token_ids[-1:]
        return replace(prompt, negative_ids=negative)

    def _heal(self, prompt: Prompt, options: Options) -> tuple[Prompt, "_Healing | None"]:
        """Take back the prompt's last token, so that a longer one can stand in its place."""
        if not options.token_healing or self.vocabulary is None or len(prompt.token_ids) < 2:
            return prompt, None
        check_token_ids("the prompt", prompt.token_ids, self._runner.vocab_size)
        *rest, last = prompt.token_ids
        vocab_size = self._runner.vocab_size
        allowed = id_array(self.vocabulary.extensions(last), vocab_size)
        text = Detokenizer(self.vocabulary, rest).push(last)
        if len(allowed) < 2 or not text:
            return prompt, None
        healed = Prompt(replace(prompt.inputs, token_ids=rest), rest, rest)
        mask = bit_mask(allowed, vocab_size)
        return healed, _Healing(OnlyTokens(mask, range(len(rest) + 1)), len(text))

    def _shaping(self, request: Request, before: list[int]) -> Shaping:
        if self.vocabulary is None or self._grammars is None:
            return Shaping()
        return Shaping.of(request, before, self.vocabulary, self._grammars)

    def _own_processors(
        self, options: Options, prompt_len: int, healing: "_Healing | None", shaping: Shaping
    ) -> Callable[[], list[Processor]]:
        def make() -> list[Processor]:
            made = [self._processors.build(call) for call in options.logits_processors or []]
            made += [healing.first_token] if healing else []
            return [*made, *shaping.processors(prompt_len)]

        return make

    def _assistant(self, options: Options) -> Assistant | None:
        if options.assistant_early_exit:
            raise InvalidRequest(
                "assistant_early_exit loads weights, which a request to a server may not do; "
                "name one of the operator's assistants in assistant_model"
            )
        if (name := options.assistant_model) is None:
            return None
        if name not in self._assistants:
            known = ", ".join(sorted(self._assistants)) or "none"
            raise InvalidRequest(
                f"assistant_model {name[:64]!r} is not registered; this server has: {known}"
            )
        return self._assistants[name]


@dataclass(frozen=True, slots=True)
class _Healing:
    first_token: OnlyTokens  # it must continue the text taken from the prompt
    num_chars: int


def _without_idle_stops(options: Options) -> Options:
    """Stops apply to free text, and a document leaves none."""
    if options.structured_output is None:
        return options
    return options.model_copy(update={"stop_strings": None, "stop_regex": None})


def _strategy(generation: Generation) -> Callable[[Job], Steps[None]]:
    if not generation.max_new_tokens:
        return Choices(generation)
    if generation.num_beams > 1:
        return BeamSearch(generation)
    if generation.hooks.sees_batch and len(generation.prompts) * generation.width > 1:
        return LockStep(generation)
    return Choices(generation)
