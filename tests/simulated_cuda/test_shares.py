"""A model loads within its share of a GPU, though it measures more than was forecast."""

import pytest

from shoal.cluster.config.model import Config
from shoal.cluster.sharing.lineup import ListedModel
from shoal.cluster.sharing.planning import assign, settings_to_size
from shoal.engine.cache.memory_plan import GIB, Memory
from shoal.worker.needs import need_of
from tests.simulated_cuda import engines
from tests.simulated_cuda.device.gpu import GPUS


@pytest.mark.parametrize(
    ("neighbour", "peak"),
    [({}, 2 * GIB), ({"num_blocks": None, "max_running": 10**6}, 400 << 20)],
    ids=["with memory to spare", "beside one that wants it all"],
)
def test_a_fixed_pool_fits_its_share(llama, neighbour, peak):
    folder, model = str(llama[0]), llama[1]
    entries = [folder, {"model": folder, "served_model_name": "neighbour"} | neighbour]
    server = Config(models=entries, **engines.SMALL)
    configs = server.each_model()
    needs = {each.names[0]: need_of(settings_to_size(server, each)) for each in configs}
    lineup = assign(server, [*map(ListedModel, configs)], needs, 1, Memory(8 * GIB, 8 * GIB))
    own, other = (each.config for each in lineup.models)
    assert own.memory_limit + other.memory_limit < 0.9 * 8 * GIB
    GPUS[0].total_bytes, GPUS[0].peak_bytes = 8 * GIB, peak
    share = {"memory_limit": own.memory_limit, "memory_fraction": own.memory_fraction}
    with engines.serve(folder, **share) as llm:
        engines.assert_same_answers(llm, model, lengths=[5], max_new_tokens=3)
