"""Takes some inputs of a grouped matrix, wherever its groups begin and however they are strewn."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.interface import Matrix, Piece, patched

_SMALLEST_GROUP = 16  # that kernels multiply quickly


def with_inputs(matrix: Matrix, inputs: range, group_of_input: Tensor | None = None) -> Matrix:
    form, (codes, output_scales, *of_groups) = matrix.format, matrix.parts
    assert isinstance(form, Grouped)
    if not form.group:
        if len(inputs) < matrix.inputs:
            codes = form.pack(form.unpack(codes)[:, inputs.start : inputs.stop])
        return Matrix(form, (codes, output_scales), len(inputs))

    in_order = torch.arange(matrix.inputs, device="cpu") // form.group
    groups = in_order if group_of_input is None else group_of_input.long()
    # A cut inside a group makes all the groups smaller, so that it falls on an edge.
    size = math.gcd(form.group, inputs.start)
    if inputs.stop < matrix.inputs and (even := math.gcd(size, inputs.stop)) >= _SMALLEST_GROUP:
        size = even  # or else the last group is padded, with the next rank's codes
    if not groups.equal(in_order) or size < min(form.group, _SMALLEST_GROUP) or size % 2:
        return _gathered(matrix, form, inputs, groups[inputs.start : inputs.stop])
    own = slice(inputs.start // size, -(-inputs.stop // size))
    of_groups = [part.repeat_interleave(form.group // size, 1)[:, own] for part in of_groups]
    codes = codes[:, own.start * size * form.bits // 8 : own.stop * size * form.bits // 8]
    return Matrix(replace(form, group=size), (codes, output_scales, *of_groups), len(inputs))


def _gathered(matrix: Matrix, form: Grouped, inputs: range, groups: Tensor) -> Matrix:
    """Brings each group's inputs together, and fills groups up with columns of zeros."""
    assert form.group
    codes, output_scales, *of_groups = matrix.parts
    order, counts = groups.argsort(stable=True), groups.bincount()
    size = _SMALLEST_GROUP if form.group % 2 or (counts % form.group).any() else form.group
    runs = -(-counts // size)  # each of which becomes a group
    owners = torch.repeat_interleave(runs)
    starts, firsts = size * (runs.cumsum(0) - runs), counts.cumsum(0) - counts
    places = torch.arange(len(order), device="cpu") + (starts - firsts)[groups[order]]

    of_groups = [part[:, owners] for part in of_groups]
    blank = of_groups[1] if form.has_zeros else codes.new_full(of_groups[0].shape, form.middle)
    arranged, columns = blank.repeat_interleave(size, 1), order.new_zeros(len(owners) * size)
    arranged[:, places], columns[places] = form.unpack(codes)[:, inputs.start + order], order
    form = replace(form, group=size)
    stored = Matrix(form, (form.pack(arranged), output_scales, *of_groups), len(columns))
    return patched([Piece(stored, columns)], len(inputs))
