import itertools

import pytest

import pipestats as ps


@pytest.fixture
def waiting():
    return [0]


@pytest.fixture
def messages(agg, clock, waiting):
    source = clock.paced(0.001, itertools.count())
    return ps.watch(source, "recv", aggregator=agg, backlog=lambda: waiting[0])


@pytest.fixture
def stand(agg, clock, waiting):
    """Lets a second pass for each amount of waiting work, and gives the report."""

    def run(amounts):
        for waiting[0] in amounts:
            clock.sleep(1)
            agg.snapshot()
        return ps.report(agg)

    return run
