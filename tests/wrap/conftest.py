import pytest

from pipestats.store import LaneWriter, lane


@pytest.fixture(params=["usual", "general", "hot"])
def either_path(request, monkeypatch):
    """Runs a test as users would, with no hot path, and with the hot path from the second call."""
    if request.param == "general":
        monkeypatch.setattr(LaneWriter, "promote", lambda *_: None)
    elif request.param == "hot":
        monkeypatch.setattr(lane, "_WARM_UP", 0)
        monkeypatch.setattr(LaneWriter, "is_brief", True)
