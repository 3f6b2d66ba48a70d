"""Model makers' own templates. `SHOAL_TEST_TEMPLATES` may name a folder of them."""

import os
from pathlib import Path

import pytest

from tests.engine.chat import checks
from tests.engine.chat.chat_models import ChatModel

REAL = sorted(Path(os.environ.get("SHOAL_TEST_TEMPLATES", "/nowhere")).glob("*.jinja"))


@pytest.mark.parametrize("has_marks", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_a_real_template(path, has_marks):
    model = ChatModel(path.read_text(), has_marks=has_marks)
    assert model.format.calls, model.template.chosen.calls_summary
    checks.check_nothing_is_dropped(model)
    checks.check_replies_are_read(model)
    checks.check_own_replies_are_allowed(model)
    checks.check_grammars(model, walks=2)
