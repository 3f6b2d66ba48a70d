"""Which model takes a call that names none."""

from types import SimpleNamespace

import pytest

from shoal.cluster.api.model_table import ModelTable, TableRow
from shoal.engine.errors import InvalidRequest, ModelFailed, Unavailable


class Row(TableRow):
    @property
    def tasks(self):
        return self.model or []


def table(**rows):
    backend = SimpleNamespace(changes=SimpleNamespace(adapters={}))
    listed = [Row([name], name, backend, *fields) for name, fields in rows.items()]
    return ModelTable.of_rows(listed, is_list=True)


def test_the_first_that_can_do_the_task_takes_it():
    models = table(e=[["embed"]], base=[["complete"]], chat=[["complete", "chat"]])
    assert [models.find(None, t).name for t in ("embed", "complete", "chat")] == [
        "e",
        "base",
        "chat",
    ]
    with pytest.raises(
        InvalidRequest, match="none that is served here has the task rerank: 'e' has"
    ):
        models.find(None, "rerank")
    assert table(e=[["embed"]], r=[["rerank"]]).find_tokenizer(None).name == "e"


def test_another_model_stands_in_for_text_but_never_for_vectors():
    models = table(
        a=[["chat"], None, "lost"], b=[["chat"]], c=[["embed"], None, "lost"], d=[["embed"]]
    )
    assert models.find(None, "chat").name == "b"
    with pytest.raises(ModelFailed, match="'c' failed to load: lost"):
        models.find(None, "embed")


def test_one_whose_files_are_on_their_way_keeps_its_place():
    with pytest.raises(Unavailable, match="'slow' are still being fetched"):
        table(slow=[None], b=[["chat"]]).find(None, "chat")
    with pytest.raises(ModelFailed, match="'broken' failed to load: no config"):
        table(broken=[None, "no config"], b=[["chat"]]).find(None, "embed")
