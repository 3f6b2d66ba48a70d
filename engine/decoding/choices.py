"""Greedy search and sampling. The choices share the prompt's blocks, then go their own ways."""

from shoal.engine.decoding.branch import Branch, open_branch
from shoal.engine.decoding.choice import ChoiceWriter, PromptLogprobs
from shoal.engine.decoding.generation import Generation
from shoal.engine.decoding.speculation import Drafter, choice_drafters
from shoal.engine.decoding.tasks import (
    Await,
    Decode,
    Draw,
    DrawEach,
    Hold,
    Job,
    Pick,
    Rows,
    Score,
    Sequel,
    Steps,
)
from shoal.engine.sampling.history import History
from shoal.engine.sampling.pipeline import Pipeline
from shoal.engine.sampling.processors import choice_pipelines


class Choices:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        parts = zip(choice_pipelines(generation), choice_drafters(generation), strict=True)
        self._decoders = [_Decoder(generation, pipeline, drafter) for pipeline, drafter in parts]

    def __call__(self, job: Job) -> Steps[None]:
        generation = self._generation
        for decoder, progress in zip(self._decoders, generation.resume or (), strict=False):
            yield from decoder.make_mask_ahead(
                [] if generation.options.is_stepwise else progress.token_ids
            )
        branch, prompt_logprobs = yield from open_branch(job, generation, generation.prompts[0])
        first_rows: list[Rows] | None = None
        if len(self._decoders) > 1 and generation.max_new_tokens and not generation.resume:
            first_rows = yield Score(branch.sequences)
        for index, decoder in enumerate(self._decoders):
            # Drawing changes a row in place, so each choice gets its own.
            rows = first_rows and [Rows(part.tensor().clone(), 0) for part in first_rows]
            own = branch if decoder is self._decoders[-1] else branch.fork()
            job.spawn(decoder.run(own, index, prompt_logprobs, rows))
            if job.closed:
                return


class _Decoder:
    """One choice. Making it can be slow, so that happens before the job reaches the engine."""

    def __init__(self, generation: Generation, pipeline: Pipeline, drafter: Drafter | None) -> None:
        self._generation = generation
        self._pipeline = pipeline
        self._criteria = generation.hooks.criteria + generation.own_criteria()
        self._drafter = drafter
        self._mask = pipeline.grammar
        # The governor counts on a draft in the next step, and an assistant holds it anyway.
        looks_up = generation.options.prompt_lookup_num_tokens and not generation.assistant
        self._hold = Hold.IF_CHEAP if looks_up else Hold.ALWAYS

    def run(
        self, branch: Branch, index: int, prompt_logprobs: PromptLogprobs, rows: list[Rows] | None
    ) -> Steps[None]:
        generation = self._generation
        choice = ChoiceWriter(branch.job, generation, generation.prompts[0], index, prompt_logprobs)
        if not generation.max_new_tokens and not choice.finished:
            choice.finish_empty()
        yield from self._replay(branch, choice)
        drafter, pipeline, sequences = self._drafter, self._pipeline, branch.sequences
        grammar = self._mask.grammar if self._mask else None
        is_plain = len(sequences) == 1 and not (generation.hooks.recording or self._criteria)
        randomness = generation.randomness(index) if generation.options.samples else None
        limit, sequence, is_planned = generation.max_new_tokens, sequences[0], False
        while not choice.finished:
            room = limit - choice.num_tokens - 1
            is_slow = grammar is not None and grammar.is_slow
            sequel: Sequel = Hold.IF_CHEAP if is_slow else sequences if room else Hold.NEVER
            drafting = drafter if drafter and drafter.is_awake and not is_slow else None
            if drafting and rows is None and not is_planned:
                guesses = yield from drafting.propose(branch, choice, room)
                if guesses:
                    num_kept = yield from self._check(branch, choice, guesses)
                    drafting.report(len(guesses), num_kept)
                    continue
            if is_plain and rows is None and not drafting:
                uniform = randomness.uniform(choice.num_tokens) if randomness else None
                pick: Pick = yield Decode(sequence, pipeline, uniform, sequel)
                pipeline.observe(token_id := pick.token_id)
                choice.accept(token_id, pick.logprob)
            else:
                rows = rows or (yield Score(sequences))
                sequel = self._hold if drafting and drafting.needs_next_token(branch) else sequel
                token_id = yield from self._choose(choice, branch.guided(rows), rows[0], sequel)
                rows = None
            if is_slow and not choice.finished:
                yield from self.make_mask_ahead([])
            is_planned = sequence.num_tentative > 0
            for each in sequences:
                each.append(token_id)
        branch.close()

    def make_mask_ahead(self, unseen_ids: list[int]) -> Steps[None]:
        if self._mask is not None and self._mask.grammar.is_slow:
            yield Await(
                self._mask.make_ahead(History(self._pipeline.history.token_ids + unseen_ids))
            )

    def _choose(
        self,
        choice: ChoiceWriter,
        scores: Rows,
        logits: Rows,
        sequel: Sequel = Hold.ALWAYS,
    ) -> Steps[int]:
        generation = self._generation
        recording = generation.hooks.recording
        own_logits = logits.tensor().clone() if recording else None
        uniform = generation.uniform(choice.index, choice.num_tokens)
        pick: Pick = yield Draw(scores, self._pipeline, uniform, logits, sequel)
        if recording and own_logits is not None:
            recording.add(pick.scores, own_logits)
        self._accept(choice, pick)
        return pick.token_id

    def _accept(self, choice: ChoiceWriter, pick: Pick) -> None:
        self._pipeline.observe(pick.token_id)
        stop = False
        if self._criteria:
            input_ids = self._pipeline.history.tensor(self._generation.device)
            (stop,) = self._generation.criteria_met(self._criteria, input_ids)
        choice.accept(pick.token_id, pick.logprob, stop)

    def _check(self, branch: Branch, choice: ChoiceWriter, guesses: list[int]) -> Steps[int]:
        """Score guesses in one step, and keep them for as long as each is what would have been
        chosen anyway. So speculation cannot change the output. Returns how many were kept."""
        for sequence in branch.sequences:
            sequence.extend_tentatively(guesses)
        rows: list[Rows] = yield Score(branch.sequences)
        scores, logits = branch.guided(rows), rows[0]
        picks = yield from self._draw_ahead(choice, scores, logits, guesses)
        for kept, guess in enumerate([*guesses, None]):
            if not picks:
                token_id = yield from self._choose(choice, scores.row(kept), logits.row(kept))
            elif isinstance(pick := picks[kept], Exception):
                raise pick
            else:
                self._accept(choice, pick)
                token_id = pick.token_id
            if choice.finished or token_id != guess:
                break
        for sequence in branch.sequences:
            sequence.keep_tentative(kept)
        branch.append(token_id)
        branch.job.num_drafted += len(guesses)
        branch.job.num_accepted += kept
        return kept

    def _draw_ahead(
        self, choice: ChoiceWriter, scores: Rows, logits: Rows, guesses: list[int]
    ) -> Steps[list[Pick | Exception]]:
        """Draw from every row at once, as if all guesses were right, where the pipeline can."""
        if not self._pipeline.can_look_ahead:
            return []
        draws = []
        for offset, pipeline in enumerate(self._pipeline.along(guesses)):
            uniform = self._generation.uniform(choice.index, choice.num_tokens + offset)
            draws.append(Draw(scores.row(offset), pipeline, uniform, logits.row(offset)))
        picks: list[Pick | Exception] = yield DrawEach(draws, self._hold)
        return picks

    def _replay(self, branch: Branch, choice: ChoiceWriter) -> Steps[None]:
        """Bring text, penalties and processors to where an earlier attempt left them."""
        stepwise, sent = self._generation.options.is_stepwise, choice.progress.token_ids
        for token_id in sent:
            if choice.finished:
                return
            if stepwise:
                rows = yield Score(branch.sequences)
                yield Draw(branch.guided(rows), self._pipeline, None, rows[0])
                branch.append(token_id)
            self._accept(choice, Pick(token_id))
        if sent and not stepwise and not choice.finished:
            branch.skip_over(sent)
