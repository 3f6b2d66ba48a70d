import asyncio
import threading

from shoal.cluster.catalog import Catalog, Edition
from shoal.cluster.gateway import catalog_copy
from shoal.cluster.on_ray import head
from shoal.engine.errors import Unavailable


class AbsentHead:
    key = "deployment"

    def __init__(self):
        self.is_back, self.waiting = threading.Event(), []

    def read(self):
        self.waiting.append(threading.current_thread())
        self.is_back.wait(120)
        return Catalog(Edition(None, "weights"), {})


async def test_calls_to_an_absent_head_hold_a_few_threads_and_none_of_the_loops(monkeypatch):
    monkeypatch.setattr(catalog_copy, "_STORE_S", 0.01)
    store = AbsentHead()
    models = [catalog_copy.CatalogCopy(store, gateways=1) for _ in range(40)]
    try:
        changes = (model.change(lambda catalog: catalog) for model in models)
        outcomes = await asyncio.gather(*changes, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {Unavailable}
        assert await asyncio.wait_for(asyncio.to_thread(str, 1), 60) == "1"
    finally:
        store.is_back.set()
    assert await head.ask_head(store.is_back.is_set)
    assert len(store.waiting) <= head.THREADS, "a change that was refused was still begun"
