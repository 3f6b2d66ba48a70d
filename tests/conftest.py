import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with a byte tokenizer."""
    from tests.models import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny-llama")
    save_tiny_model(folder)
    return str(folder)
