"""Chooses the next token of every request in a batch. Each row pays only for what it asks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.engine.decoding.tasks import Draw, Pick, Rows
from shoal.engine.errors import InvalidRequest
from shoal.engine.sampling.documents import make_masks_together
from shoal.engine.sampling.download import Download
from shoal.engine.sampling.edits import Edits
from shoal.engine.sampling.logprobs import logprob_table, read_logprob
from shoal.engine.sampling.ops import SamplingOps, log_softmax, to_device
from shoal.engine.sampling.penalties import apply_penalties
from shoal.engine.sampling.pipeline import Processor
from shoal.engine.sampling.rules import HostProcessor

# These are the device's failures, never one request's.
DEVICE_FAULTS = (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError)


def no_token_left() -> InvalidRequest:
    return InvalidRequest(
        "no token can be chosen: the options ban every token or make a score NaN or infinite"
    )


@dataclass(slots=True)
class Drawing:
    """Tokens that have been chosen, perhaps on a device that has yet to get there."""

    draws: Sequence[Draw]
    tokens: Tensor = field(init=False)
    download: Download = field(init=False)  # tokens, their scores, then the logprob table
    reported: list[tuple[int, int]] = field(default_factory=list)  # (row, width) of each line
    kept: dict[int, Tensor] = field(default_factory=dict)
    errors: dict[int, Exception] = field(default_factory=dict)

    def wait(self) -> list[Pick | Exception]:
        numbers, count = self.download.wait(), len(self.draws)
        token_ids, scores = list(map(int, numbers[:count])), numbers[count : 2 * count]
        picks = list(map(Pick, token_ids))
        start = 2 * count
        for row, width in self.reported:
            picks[row].logprob = read_logprob(numbers[start : start + width], token_ids[row])
            start += width
        for row, kept in self.kept.items():
            picks[row].scores = kept
        errors = self.errors
        if not math.isfinite(sum(scores)):
            unsound = (row for row in range(count) if not _is_sound(scores[row], self.draws[row]))
            errors = {row: no_token_left() for row in unsound} | errors
        return [errors.get(row, pick) for row, pick in enumerate(picks)] if errors else [*picks]


def start_drawing(draws: Sequence[Draw], ops: SamplingOps) -> Drawing:
    """Queue the work of choosing. It may overwrite the draws' rows."""
    drawing = Drawing(draws)
    filters = {row: draw.pipeline.filter for row, draw in enumerate(draws) if draw.pipeline.filter}
    busy = [(row, draw.pipeline) for row, draw in enumerate(draws) if not draw.pipeline.is_bare]
    # Each count of alternatives has its own table: with a shared one, ties would depend on others.
    tables: dict[tuple[int, bool], list[int]] = {}
    for row, pipeline in busy:
        if pipeline.logprobs is not None:
            tables.setdefault((pipeline.logprobs, pipeline.processed_logprobs), []).append(row)
    own_logprobs = {
        num_top: log_softmax(_stack([draws[row].own_logits for row in rows]))
        for (num_top, processed), rows in tables.items()
        if not processed
    }

    scores = _stack([draw.scores for draw in draws])
    _process(drawing, scores, [(row, p.early) for row, p in busy if p.early])
    if penalized := [(row, p.penalties) for row, p in busy if p.penalties]:
        apply_penalties(scores, penalized)
    _process(drawing, scores, [(row, p.middle) for row, p in busy if p.middle])
    if any(draw.pipeline.rules for draw in draws):
        _follow_rules(drawing, scores, ops)
    _process(drawing, scores, [(row, p.warpers) for row, p in busy if p.warpers])
    if filters:
        subset, index = _subset(scores, list(filters))
        ops.warp(subset, list(filters.values()))
        if index is not None:
            scores.index_copy_(0, index, subset)
    _process(drawing, scores, [(row, p.late) for row, p in busy if p.late])
    drawing.tokens = tokens = choose_tokens(scores, [draw.uniform for draw in draws], ops)

    numbers = [tokens.double(), scores.gather(1, tokens.unsqueeze(1)).view(-1).double()]
    for (num_top, processed), rows in tables.items():
        logprobs = log_softmax(_subset(scores, rows)[0]) if processed else own_logprobs[num_top]
        table = logprob_table(logprobs, _subset(tokens, rows)[0], num_top)
        drawing.reported += [(row, table.shape[1]) for row in rows]
        numbers.append(table.view(-1))
    drawing.download = Download(torch.cat(numbers))
    for row, pipeline in busy:
        if pipeline.keeps_scores:
            drawing.kept[row] = scores[row : row + 1].clone()
    return drawing


def _is_sound(score: float, draw: Draw) -> bool:
    """Plus infinity forces a token, which is fine for greedy search and leaves no distribution."""
    return math.isfinite(score) or (score == math.inf and draw.uniform is None)


def _stack(rows: Sequence[Rows]) -> Tensor:
    """One tensor of single rows, without a copy in the usual case that they are consecutive."""
    runs: list[Tensor] = []
    logits, first, end = rows[0].logits, rows[0].first, rows[0].first
    for row in rows:
        if row.first != end or row.logits is not logits:
            runs.append(logits[first:end])
            logits, first = row.logits, row.first
        end = row.first + 1
    return torch.cat([*runs, logits[first:end]]) if runs else logits[first:end]


def _subset(scores: Tensor, rows: list[int]) -> tuple[Tensor, Tensor | None]:
    if len(rows) == len(scores):
        return scores, None
    index = to_device(rows, torch.int64, scores.device)
    return scores.index_select(0, index), index


def _follow_rules(drawing: Drawing, scores: Tensor, ops: SamplingOps) -> None:
    pipelines = [draw.pipeline for draw in drawing.draws]
    make_masks_together(
        [
            p.grammar.after(p.history)
            for p in pipelines
            if p.grammar and p.rules and not p.history.guesses
        ]
    )
    edits = Edits(scores.shape[1])
    for row, pipeline in enumerate(pipelines):
        try:
            for rule in pipeline.rules:
                rule.edit(pipeline.history, row, edits)
        except InvalidRequest as error:  # usual after a wrong guess, so it must not hold `scores`
            drawing.errors.setdefault(row, error.with_traceback(None))
        except Exception as error:
            drawing.errors.setdefault(row, error)
    edits.apply(scores, ops)


def _process(drawing: Drawing, scores: Tensor, stages: list[tuple[int, list[Processor]]]) -> None:
    for row, processors in stages:
        if row in drawing.errors:
            continue
        history = drawing.draws[row].pipeline.history
        result = target = scores[row : row + 1]
        try:
            for processor in processors:
                if isinstance(processor, HostProcessor):
                    result = processor.on_host(history, result)
                else:
                    result = processor(history.tensor(scores.device), result)
            if result is not target:
                target.copy_(result)
        except DEVICE_FAULTS:
            raise
        except Exception as error:
            drawing.errors[row] = error


def choose_tokens(scores: Tensor, uniforms: list[float | None], ops: SamplingOps) -> Tensor:
    sampled = {row: uniform for row, uniform in enumerate(uniforms) if uniform is not None}
    if not sampled:
        return ops.argmax(scores)
    subset, index = _subset(scores, list(sampled))
    drawn = ops.draw(subset, list(sampled.values()))
    return drawn if index is None else ops.argmax(scores).index_copy_(0, index, drawn)
