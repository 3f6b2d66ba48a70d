import pytest
import torch

from shoal.worker.formats import format_for
from shoal.worker.formats.grouped import Grouped
from tests.worker.driver import assert_matches
from tests.worker.families import save_family
from tests.worker.threads import ThreadRanks


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("int4", 32), 0.083),  # rounding to the group's extreme, as Q4_0 does, loses 0.086
        (("int4", None), 0.16),
        (("int8", 64, "bfloat16", True), 0.007),
        (("e4m3", None), 0.028),
        (("e4m3", 128, "float32"), 0.028),
        (("e2m1", 16, "e4m3"), 0.1),
        (("e2m1", 32, "e8m0"), 0.13),
    ],
    ids=str,
)
def test_what_rounding_loses(arguments, error):
    torch.manual_seed(0)
    form, weight = Grouped(torch.float32, *arguments), torch.randn(70, 333) * 1e-6
    weight[5] = 0
    matrix = form.encode(weight)
    assert (matrix.decode(torch.float32) - weight).norm() < error * weight.norm()
    assert sum(part.nbytes for part in matrix.parts) == form.num_bytes(70, 333)
    assert torch.equal(
        form.encode(weight[3:9]).decode(torch.float32), matrix.decode(torch.float32)[3:9]
    )


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
@torch.no_grad()
def test_a_model_gives_the_logits_of_its_rounded_weights(tmp_path, quantization):
    model, form = save_family(tmp_path, "llama"), format_for(quantization, torch.float32)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            own = form if "layers" in name else form.for_tables()
            weight.copy_(own.encode(weight).decode(torch.float32))
    for ranks in 1, 2:
        assert_matches(ThreadRanks(tmp_path, ranks, quantization=quantization), model)
