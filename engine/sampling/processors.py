"""Turns options into logits processors, in the order that transformers applies them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from shoal.engine.options.model import INT32_MAX, Options
from shoal.engine.sampling.biases import Ban, BanCopying, Force, OnlyTokens, PhraseBias, TokenBias
from shoal.engine.sampling.edits import bit_mask, id_array
from shoal.engine.sampling.entropy_warpers import EtaCutoff, TopH
from shoal.engine.sampling.grammar_mask import mask_among
from shoal.engine.sampling.history import History
from shoal.engine.sampling.ops import BANNED, Filter
from shoal.engine.sampling.penalties import Penalties, apply_penalties
from shoal.engine.sampling.pipeline import Pipeline, Processor
from shoal.engine.sampling.rules import Rule
from shoal.engine.sampling.stock_processor import StockProcessor
from shoal.engine.sampling.watermarks import watermark_processor

if TYPE_CHECKING:
    from shoal.engine.decoding.generation import Generation, Prompt

# A temperature below this overflows float32 logits, and already chooses as greedy search does.
_MIN_TEMPERATURE = 1e-20
_MAX_TEMPERATURE = 1e20  # an infinite one would turn bans into NaN


def choice_pipelines(generation: "Generation") -> Iterator[Pipeline]:
    """One for each choice, with the common stages left as data so that they can be batched.

    The choices share the built-in processors' tables, which can be large.
    """
    options, prompt = generation.options, generation.prompts[0]
    shared = Pipeline(
        History([]),
        logprobs=options.logprobs,
        processed_logprobs=bool(options.processed_logprobs),
        keeps_scores=generation.hooks.recording is not None,
    )
    if generation.hooks.processors:  # they may take the place of any stage
        for _ in range(options.num_choices):
            middle = [_own_copy, *batch_processors(generation, [prompt])]
            yield replace(
                shared,
                history=History(prompt.shown_ids[:]),
                middle=middle,
                grammar=mask_among(middle),
            )
        return
    shared.early = list(_before_penalties(generation, [prompt], 1))
    bans = list(_bans(generation, [prompt], 1))
    shared.filter = common_filter(options)
    if options.samples and options.top_h is not None:  # it comes between temperature and top-k
        shared.warpers = list(_before_filters(options))
        shared.filter = common_filter(options.model_copy(update={"temperature": None}))
    late = list(_after_filters(generation, 1))
    penalized = _repeats(options) or _has_offsets(options)
    penalties = _penalties(prompt.token_ids, options) if penalized else None
    # A caller's code may keep state, so it must never see a wrong guess.
    hooks = generation.hooks
    is_watched = options.logits_processors or hooks.allowed_tokens or hooks.recording
    for _ in range(options.num_choices):
        middle, rules = _split_off_rules([*bans, *generation.own_processors()])
        # Where waiting is free, a processor's work on a wrong guess would only be wasted.
        pays = generation.asynchronous or not (shared.early or middle or shared.warpers or late)
        yield replace(
            shared,
            history=History(prompt.shown_ids[:]),
            penalties=penalties and penalties.fork(),
            middle=middle,
            rules=rules,
            grammar=mask_among(rules),
            late=[copy.copy(processor) for processor in late],
            can_look_ahead=pays and not is_watched,
        )


def _split_off_rules(processors: list[Processor]) -> tuple[list[Processor], list[Rule]]:
    """The rules that no other processor follows can be applied with the rest of the batch's."""
    rules: list[Rule] = []
    while processors and isinstance(last := processors[-1], Rule):
        rules.insert(0, last)
        processors.pop()
    return processors, rules


def common_filter(options: Options) -> Filter | None:
    top_p = 1.0 if options.top_p is None else options.top_p
    result = Filter(_temperature(options), max(0, options.top_k or 0), top_p, options.min_p or 0.0)
    return result if options.samples and result != Filter() else None


def batch_processors(
    generation: "Generation", prompts: list["Prompt"], width: int = 1
) -> list[Processor]:
    """For `width` rows of each prompt in one tensor, as `generate()` has them."""
    options = generation.options
    processors = list(_before_penalties(generation, prompts, width))
    if _repeats(options):
        repetition = Options(repetition_penalty=options.repetition_penalty)
        processors.append(_RepetitionPenalty(prompts, repetition))
    if _has_offsets(options):
        offsets = options.model_copy(update={"repetition_penalty": None})
        processors.append(_Penalize(prompts, offsets))
    processors += _bans(generation, prompts, width)
    processors = merged(processors, generation.hooks.processors) + generation.own_processors()
    keep = len(generation.eos_ids or [0]) + 1 if generation.num_beams > 1 else 1
    if options.samples:
        processors += _before_filters(options)
        if (options.top_k or 0) > 0:
            processors.append(_stock("TopKLogitsWarper", options.top_k, min_tokens_to_keep=keep))
        if options.top_p is not None and options.top_p < 1:
            processors.append(_stock("TopPLogitsWarper", options.top_p, min_tokens_to_keep=keep))
        if options.min_p:
            processors.append(_stock("MinPLogitsWarper", options.min_p, min_tokens_to_keep=keep))
    return [*processors, *_after_filters(generation, keep)]


def merged(built_in: list[Any], custom: list[Any]) -> list[Any]:
    """A caller's object replaces the built-in one of its class in place. The rest go last."""
    by_class = {type(item): item for item in reversed(custom)}
    result = [by_class.get(getattr(item, "stands_for", type(item)), item) for item in built_in]
    return result + [item for item in custom if not any(item is kept for kept in result)]


def _own_copy(input_ids: Tensor, scores: Tensor) -> Tensor:
    """A caller's processor may keep its argument, and the engine writes to its rows again."""
    return scores.clone()


def _stock(name: str, *args: Any, **kwargs: Any) -> Processor:
    return StockProcessor(getattr(stock, name)(*args, **kwargs))


def _before_penalties(
    generation: "Generation", prompts: list["Prompt"], width: int
) -> Iterator[Processor]:
    options = generation.options
    if options.sequence_bias:
        bias = {tuple(phrase): value for phrase, value in options.sequence_bias}
        yield PhraseBias(bias.items(), generation.device, stock.SequenceBiasLogitsProcessor)
    if (penalty := options.encoder_repetition_penalty) not in (None, 1):
        # One row for each row of scores, which older versions of transformers do not see to.
        inputs = _inputs(prompts, generation.device).repeat_interleave(width, dim=0)
        yield _stock("EncoderRepetitionPenaltyLogitsProcessor", penalty, inputs)


def _bans(generation: "Generation", prompts: list["Prompt"], width: int) -> Iterator[Processor]:
    options, device = generation.options, generation.device
    eos_ids, prompt_len = generation.eos_ids, generation.prompt_len
    ids = partial(id_array, vocab_size=generation.vocab_size)
    if options.logit_bias:
        yield TokenBias(options.logit_bias)
    if options.no_repeat_ngram_size:
        yield _stock("NoRepeatNGramLogitsProcessor", options.no_repeat_ngram_size)
    if size := options.encoder_no_repeat_ngram_size:
        inputs = [prompt.input_ids for prompt in prompts]
        if size <= len(inputs[0]):  # a longer one bans nothing, and is slow to set up
            yield BanCopying(size, inputs)
    if bad_words := {*map(tuple, options.bad_words_ids or [])} - {(eos,) for eos in eos_ids}:
        bans = [(word, BANNED) for word in bad_words]
        yield PhraseBias(bans, device, stock.NoBadWordsLogitsProcessor)
    min_length = options.min_length or 0
    if options.min_new_tokens is not None:
        min_length = prompt_len + options.min_new_tokens
    if min_length > prompt_len and (ending := sorted({*eos_ids, *generation.stop_ids})):
        yield Ban(ids(ending), range(min_length), stock.MinLengthLogitsProcessor)
    if generation.hooks.allowed_tokens is not None:
        yield _stock("PrefixConstrainedLogitsProcessor", generation.hooks.allowed_tokens, width)
    # Checkpoints force tokens by default, and a request cannot unset that, so its own rules win.
    may_force = not generation.is_constrained and options.allowed_token_ids is None
    if may_force and options.forced_bos_token_id is not None:
        yield Force(ids([options.forced_bos_token_id]), 1, stock.ForcedBOSTokenLogitsProcessor)
    if may_force and (forced := options.forced_eos_token_id):
        last = prompt_len + generation.max_new_tokens - 1
        yield Force(ids(forced), last, stock.ForcedEOSTokenLogitsProcessor)
    if options.remove_invalid_values:
        yield _stock("InfNanRemoveLogitsProcessor")
    if (decay := options.exponential_decay_length_penalty) and eos_ids:
        ends = torch.tensor(eos_ids, device=device)
        yield _KeepingBans(stock.ExponentialDecayLengthPenalty(decay, ends, prompt_len))
    if suppressed := options.suppress_tokens:
        yield Ban(ids(suppressed), range(INT32_MAX), stock.SuppressTokensLogitsProcessor)
    if suppressed := options.begin_suppress_tokens:
        begin = prompt_len + (prompt_len == 1 and options.forced_bos_token_id is not None)
        at_start = range(begin, begin + 1)
        yield Ban(ids(suppressed), at_start, stock.SuppressTokensAtBeginLogitsProcessor)
    if allowed := options.allowed_token_ids:
        if generation.is_constrained:  # a whole document must be able to end
            allowed = [*allowed, *eos_ids, *generation.stop_ids]
        yield OnlyTokens(bit_mask(ids(allowed), generation.vocab_size), range(INT32_MAX))


def _before_filters(options: Options) -> Iterator[Processor]:
    if _temperature(options) != 1:
        yield _stock("TemperatureLogitsWarper", _temperature(options))
    if options.top_h is not None:
        yield TopH(options.top_h)


def _after_filters(generation: "Generation", keep: int) -> Iterator[Processor]:
    options, device = generation.options, generation.device
    if options.samples:
        warper: Callable[..., Processor] = partial(_stock, min_tokens_to_keep=keep)
        if (options.typical_p or 1) < 1:
            yield warper("TypicalLogitsWarper", options.typical_p)
        if options.epsilon_cutoff:
            yield warper("EpsilonLogitsWarper", options.epsilon_cutoff)
        if options.eta_cutoff:
            yield EtaCutoff(options.eta_cutoff, keep)
    if watermark := options.watermarking_config:
        yield watermark_processor(watermark, generation.vocab_size, device)
    if options.renormalize_logits:
        yield _stock("LogitNormalization")


def _temperature(options: Options) -> float:
    return min(max(options.temperature or 1.0, _MIN_TEMPERATURE), _MAX_TEMPERATURE)


def _inputs(prompts: list["Prompt"], device: torch.device) -> Tensor:
    return torch.tensor([prompt.input_ids for prompt in prompts], device=device)


def _repeats(options: Options) -> bool:
    return options.repetition_penalty not in (None, 1)


def _has_offsets(options: Options) -> bool:
    return bool(options.presence_penalty or options.frequency_penalty)


def _penalties(prompt_ids: list[int], options: Options) -> Penalties:
    return Penalties(
        prompt_ids,
        options.repetition_penalty or 1.0,
        options.presence_penalty or 0.0,
        options.frequency_penalty or 0.0,
    )


class _KeepingBans(StockProcessor):
    """Older versions of transformers' length decay turn a banned EOS into NaN."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.where(scores.isneginf(), scores, super().__call__(input_ids, scores))


class _Penalize:
    """`Penalties` with no state, for rows that may change places between steps."""

    def __init__(self, prompts: list["Prompt"], options: Options) -> None:
        self._starts = [_penalties(prompt.token_ids, options) for prompt in prompts]
        self._prompt_len = len(prompts[0].shown_ids)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        width = len(scores) // len(self._starts)
        rows = []
        for row, generated in enumerate(input_ids[:, self._prompt_len :].tolist()):
            penalties = self._starts[row // width].fork()
            for token_id in generated:
                penalties.observe(token_id)
            rows.append((row, penalties))
        scores = scores.clone(memory_format=torch.contiguous_format)
        apply_penalties(scores, rows)
        return scores


class _RepetitionPenalty(_Penalize):
    stands_for = stock.RepetitionPenaltyLogitsProcessor
