import functools
import sys

import pytest

import pipestats as ps
from pipestats.store import this_thread
from pipestats.wrap import budget
from pipestats.wrap.lines import timer

# Code with no file is a library's, so its time counts for the line that calls it.
_BURN = (
    "def burn(ms):\n    clock.__dict__.update(time=clock.time + ms / 1e3, cpu=clock.cpu + ms / 1e3)"
)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    this_thread()._occupy()  # It may hold times from an earlier test's clock.
    timer._random.seed(0)
    monkeypatch.setattr(budget, "_limited", set())


@pytest.fixture
def burn(clock, monkeypatch):
    """Spends so many milliseconds of the fake clock."""
    for name, module in list(sys.modules.items()):  # A clock in Python would be traced itself.
        if name.startswith("pipestats.wrap") and getattr(module, "now", None) is clock:
            monkeypatch.setattr(module, "now", functools.partial(getattr, clock, "time"))
    exec(compile(_BURN, "<burn>", "exec"), scope := {"clock": clock})
    return scope["burn"]


@pytest.fixture
def stage(agg):
    return lambda fn, tag="s", **options: ps.stage(fn, tag, aggregator=agg, lines=True, **options)


@pytest.fixture
def shares(agg):
    """A stage's shares in percent, by their lines' source."""
    return lambda tag="s": {
        line.source: round(100 * line.share) for line in ps.report(agg).lines if line.tag == tag
    }


def drive(function, calls=60):
    return [function(number) for number in range(calls)]
