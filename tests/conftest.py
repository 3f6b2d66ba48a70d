import logging
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from tests.hub_models import CHAT_MODELS, NO_CHAT_MODEL, whole_snapshot

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

OWN_RECORDS = logging.Filter("shoal")


@pytest.fixture
def every_log(caplog):
    """`caplog` with other libraries' records too. Their threads may add some at any time."""
    caplog.handler.removeFilter(OWN_RECORDS)
    return caplog


@pytest.fixture
def caplog(caplog):
    """pytest's own, but with Shoal's records alone."""
    caplog.handler.addFilter(OWN_RECORDS)
    yield caplog
    caplog.handler.removeFilter(OWN_RECORDS)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with a byte tokenizer."""
    from tests.models import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny-llama")
    save_tiny_model(folder)
    return str(folder)


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """Gives the folder of a tiny random model of a family. Tests only read it."""
    from tests.worker.families import CASES, save_case, save_family

    @cache
    def of(family):
        folder = tmp_path_factory.mktemp(family)
        (save_case if family in CASES else save_family)(folder, family)
        return folder

    return of


@pytest.fixture(scope="session")
def chat_model():
    """The folder of a real chat model. With none to be had a test is skipped, in CI too."""
    for name in CHAT_MODELS:
        if folder := whole_snapshot(name):
            return folder
    pytest.skip(NO_CHAT_MODEL)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if missed := [report.nodeid for report in skipped if NO_CHAT_MODEL in report.longreprtext]:
        terminalreporter.section("NOT TESTED ON A REAL CHAT MODEL", "!", yellow=True, bold=True)
        terminalreporter.line(f"These were skipped, as {NO_CHAT_MODEL}:")
        for name in missed:
            terminalreporter.line(f"  {name}")
