import pytest

from pipestats.measure import QUICK_SIZES, registry


@pytest.fixture(autouse=True)
def _own_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    yield
    registry.RULES.clear()
    QUICK_SIZES.clear()
