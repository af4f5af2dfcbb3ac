import pytest

import pipestats as ps


@pytest.fixture
def watch(agg):
    return lambda source, tag="s", **options: ps.watch(source, tag, aggregator=agg, **options)


@pytest.fixture
def stats(agg):
    return lambda tag="s": agg.snapshot()[tag]
