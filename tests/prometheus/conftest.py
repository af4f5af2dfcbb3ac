import pytest

import pipestats as ps
from pipestats import process
from tests.prometheus.helpers import scrape


@pytest.fixture(autouse=True)
def no_rank(monkeypatch):
    for rank, *_ in process._LAUNCHERS:
        monkeypatch.delenv(rank, raising=False)


@pytest.fixture
def server(agg):
    with ps.serve(0, aggregator=agg) as server:
        yield server


@pytest.fixture
def metrics(server):
    """Scrapes `agg`."""
    return lambda: scrape(server.port)
