import pytest
from transformers import AutoConfig

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.models import decide, draw_blueprint
from tests.worker.driver import assert_matches
from tests.worker.families import save_family
from tests.worker.threads import ThreadRanks


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("t5", {}),
        ("t5", {"feed_forward_proj": "gated-gelu"}),
        ("mt5", {}),
        ("bart", {}),
        ("bart", {"tie_word_embeddings": False, "scale_embedding": True}),
        ("mbart", {"scale_embedding": True}),
    ],
)
def test_logits_equal_transformers_at_one_two_and_three_ranks(tmp_path, family, overrides):
    model = save_family(tmp_path, family, **overrides)
    for ranks in (1, 2, 3):
        assert_matches(ThreadRanks(tmp_path, ranks), model, source_lengths=(5, 50, 18))


@pytest.mark.parametrize("family", ["whisper", "musicgen"])
def test_other_encoder_decoders_are_refused(family):
    config = AutoConfig.for_model(family)
    with pytest.raises(SetupError, match="only t5, mt5, bart"):
        draw_blueprint(config, decide(EngineSettings(model="x"), config))
