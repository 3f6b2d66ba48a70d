"""Beam search and beam sampling by transformers' rules, on copy-on-write blocks."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.engine.decoding.branch import Branch, open_branch, score_branches
from shoal.engine.decoding.choice import ChoiceText, ChoiceWriter, PromptLogprobs
from shoal.engine.decoding.generation import Generation, Prompt
from shoal.engine.decoding.tasks import Await, Job, Steps
from shoal.engine.messages import FinishReason, TokenLogprob
from shoal.engine.sampling.grammar_mask import mask_among
from shoal.engine.sampling.logprobs import PendingLogprobs
from shoal.engine.sampling.ops import log_softmax
from shoal.engine.sampling.processors import batch_processors
from shoal.engine.sampling.sampler import no_token_left

_LAST_RESORT = -1e9  # a total that loses to every real one, yet beats a banned token


@dataclass(slots=True)
class _Beam:
    """A node in the tree of hypotheses."""

    parent: "_Beam | None"
    transcript: ChoiceText
    total: float
    token_id: int = -1
    row: int = -1  # of the scores that its token was chosen from
    logprob: TokenLogprob | None = None
    ending: FinishReason | None = None

    def path(self) -> list["_Beam"]:
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


@dataclass(slots=True)
class _Search:
    """The hypotheses of one prompt."""

    prompt: Prompt
    prompt_logprobs: PromptLogprobs
    running: list[_Beam]
    finished: list[tuple[float, _Beam]] = field(default_factory=list)  # best first
    done: bool = False


class BeamSearch:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._num_beams = generation.num_beams
        # Enough that `num_beams` go on even if every beam's best tokens all end it.
        self._num_candidates = (
            max(2, 1 + len({*generation.eos_ids, *generation.stop_ids})) * self._num_beams
        )
        self._processors = batch_processors(generation, generation.prompts, self._num_beams)
        self._criteria = generation.hooks.criteria + generation.own_criteria()
        penalty = generation.options.length_penalty
        self._length_penalty = 1.0 if penalty is None else penalty

    def __call__(self, job: Job) -> Steps[None]:
        generation, num_beams = self._generation, self._num_beams
        searches, roots = [], []
        for prompt in generation.prompts:
            root, prompt_logprobs = yield from open_branch(job, generation, prompt)
            start = ChoiceText(generation, prompt)
            beams = [_Beam(None, start, _LAST_RESORT if i else 0.0) for i in range(num_beams)]
            searches.append(_Search(prompt, prompt_logprobs, beams))
            roots.append(root)
        logits, scores = yield from score_branches(roots)
        logits, scores = (part.repeat_interleave(num_beams, 0) for part in (logits, scores))
        branches = [root for root in roots for _ in range(num_beams)]
        shown = torch.tensor([p.shown_ids for p in generation.prompts], device=generation.device)
        input_ids = shown.repeat_interleave(num_beams, 0)
        while True:
            beams = self._extend(searches, input_ids, logits, scores)
            if all(search.done for search in searches):
                break
            input_ids = _extended(input_ids, beams)
            if (mask := mask_among(self._processors)) and mask.grammar.is_slow:
                yield Await(mask.make_rows_ahead(input_ids.tolist()))
            branches = _follow(branches, beams)
            if recording := generation.hooks.recording:
                recording.beam_tokens.append([beam.token_id for beam in beams])
                recording.beam_parents.append([beam.row for beam in beams])
            logits, scores = yield from score_branches(branches)
        for number, search in enumerate(searches):
            self._send(job, search, number * generation.options.num_choices)

    def _extend(
        self, searches: list[_Search], input_ids: Tensor, logits: Tensor, scores: Tensor
    ) -> list[_Beam]:
        """Take every search one token further, and return the beams that go on."""
        generation = self._generation
        length = input_ids.shape[1] - generation.prompt_len + 1
        if generation.prompts[0].negative_ids is None:
            scores = log_softmax(logits)  # guided scores are log-probabilities already
        for processor in self._processors:
            scores = processor(input_ids, scores)
        if generation.hooks.recording:
            generation.hooks.recording.add(scores, logits)
        groups = [self._candidates(n, search, scores, length) for n, search in enumerate(searches)]
        candidates = [beam for group in groups for beam in group]
        if self._criteria:
            stops = generation.criteria_met(self._criteria, _extended(input_ids, candidates))
            for beam, stop in zip(candidates, stops, strict=True):
                beam.ending = "stop" if stop else beam.ending
        for search, group in zip(searches, groups, strict=True):
            self._settle(search, group, length)
        running = [beam for search in searches for beam in search.running]
        if (num_top := generation.options.logprobs) is not None:
            kept = running + [b for group in groups for b in group[: self._num_beams] if b.ending]
            source = scores if generation.options.processed_logprobs else logits
            rows, token_ids = [beam.row for beam in kept], [beam.token_id for beam in kept]
            logprobs = PendingLogprobs(source[rows], token_ids, num_top).wait()
            for beam, logprob in zip(kept, logprobs, strict=True):
                beam.logprob = logprob
        return running

    def _candidates(self, number: int, search: _Search, scores: Tensor, length: int) -> list[_Beam]:
        """The best or the sampled continuations of one prompt's beams, best first."""
        generation, first_row = self._generation, number * self._num_beams
        totals = scores.new_tensor([beam.total for beam in search.running])
        flat = (scores[first_row : first_row + self._num_beams] + totals[:, None]).view(-1)
        keys = flat
        if generation.options.samples:  # Gumbel noise makes the top k a draw without replacement
            randomness = generation.randomness(number * generation.options.num_choices)
            random = torch.Generator().manual_seed(randomness.bits(length))
            noise = torch.empty(len(flat)).exponential_(generator=random).clamp_(min=1e-30)
            keys = flat - noise.log_().to(flat.device)
        places = keys.topk(min(self._num_candidates, len(flat))).indices
        ranked = sorted(zip(flat[places].tolist(), places.tolist(), strict=True), key=_best_first)
        if any(math.isnan(total) for total, _ in ranked):
            raise no_token_left()
        limit, beams = generation.limit_reached(length), []
        reads_text = generation.options.stop_strings or generation.stop_pattern
        for total, place in ranked:
            row, token_id = divmod(place, scores.shape[1])
            parent = search.running[row]
            transcript = parent.transcript
            if reads_text and not transcript.stopped:
                transcript = transcript.fork()
                transcript.push(token_id)
            ending = "stop" if transcript.stopped or token_id in generation.stop_ids else limit
            beams.append(_Beam(parent, transcript, total, token_id, first_row + row, None, ending))
        return beams

    def _settle(self, search: _Search, candidates: list[_Beam], length: int) -> None:
        """Split the candidates into finished and running ones, and decide whether to go on."""
        num_beams, early_stopping = self._num_beams, self._generation.options.early_stopping
        if not search.done:
            search.finished += [
                (self._score(beam.total, length), beam)
                for beam in candidates[:num_beams]
                if beam.ending and beam.total > _LAST_RESORT / 2
            ]
            search.finished = sorted(search.finished, key=_best_first)[:num_beams]
        for beam in candidates:
            beam.total += _LAST_RESORT if beam.ending else 0.0
        search.running = sorted(candidates, key=lambda beam: -beam.total)[:num_beams]
        if early_stopping == "never" and self._length_penalty > 0:
            length = self._generation.max_new_tokens
        best_total = search.running[0].total
        # A large enough bias outweighs `_LAST_RESORT`, so totals alone cannot enforce the limits.
        if best_total <= _LAST_RESORT / 2 or all(beam.ending for beam in candidates):
            search.done = True
        elif len(search.finished) == num_beams:
            can_improve = self._score(best_total, length) > search.finished[-1][0]
            search.done = search.done or early_stopping is True or not can_improve

    def _score(self, total: float, length: int) -> float:
        exponent = self._length_penalty * math.log(length)
        return total * math.exp(max(-80.0, min(80.0, -exponent)))  # within float32

    def _send(self, job: Job, search: _Search, first_choice: int) -> None:
        generation = self._generation
        if not search.finished:
            raise no_token_left()
        for rank in range(generation.options.num_choices):
            # Where constraints allow fewer hypotheses than were asked for, the last repeats.
            score, last = search.finished[min(rank, len(search.finished) - 1)]
            index, path = first_choice + rank, last.path()
            choice = ChoiceWriter(job, generation, search.prompt, index, search.prompt_logprobs)
            for beam in path:
                if not choice.finished:
                    ending = (beam.ending, score) if beam is last else (None, None)
                    choice.add(beam.token_id, beam.logprob, *ending)
            if generation.hooks.recording:
                generation.hooks.recording.beam_indices[index] = [beam.row for beam in path]


def _best_first(entry: tuple[float, object]) -> float:
    return -entry[0]


def _extended(input_ids: Tensor, beams: list[_Beam]) -> Tensor:
    rows, token_ids = input_ids.new_tensor([(beam.row, beam.token_id) for beam in beams]).unbind(1)
    return torch.cat([input_ids[rows], token_ids[:, None]], dim=1)


def _follow(branches: list[Branch], beams: list[_Beam]) -> list[Branch]:
    """Give each beam a branch. A parent's first child takes it over, and the others fork it."""
    unclaimed = {id(branch): branch for branch in branches}
    parents = [branches[beam.row] for beam in beams]
    children = [unclaimed.pop(id(p)) if id(p) in unclaimed else p.fork() for p in parents]
    for branch in unclaimed.values():
        branch.close()
    for child, beam in zip(children, beams, strict=True):
        child.append(beam.token_id)
    return children
