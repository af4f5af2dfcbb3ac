"""The cell magic, in a real kernel."""

import pytest

manager = pytest.importorskip("jupyter_client.manager")

LOADER = """
import time, torch
from torch.utils.data import DataLoader, Dataset

class Samples(Dataset):
    def __init__(self, delay, bad):
        self.delay, self.bad = delay, bad
    def __len__(self):
        return 40
    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.full((2,), float("nan") if index == self.bad else 1.0)
"""


@pytest.fixture(scope="module")
def cell():
    kernel, client = manager.start_new_kernel()

    def run(code):
        """The cell's status, and its outputs by kind."""
        outputs = {}

        def keep(message):
            outputs.setdefault(message["msg_type"], []).append(message["content"])

        reply = client.execute_interactive(code, output_hook=keep, timeout=180)
        return reply["content"]["status"], outputs

    assert run("%load_ext pipestats")[0] == run(LOADER)[0] == "ok"
    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def test_a_cell_that_is_run_again_shows_no_old_faults(cell):
    source = "%%pipestats --check\nfor x in DataLoader(Samples({}, {}), 4): time.sleep({})\nlen(x)"
    status, outputs = cell(source.format(0.02, 17, 0))
    (shown,) = [one["data"] for one in outputs["display_data"]]
    assert (status, outputs["execute_result"][0]["data"]["text/plain"]) == ("ok", "4")
    assert "INPUT-BOUND" in shown["text/plain"] and "element 17" in shown["text/plain"]
    assert "loader/fetch" in shown["text/html"]
    (shown,) = [one["data"] for one in cell(source.format(0, -1, 0.4))[1]["display_data"]]
    assert "CONSUMER-BOUND" in shown["text/plain"] and "NaN" not in shown["text/plain"]


def test_a_failing_cell_fails_with_one_traceback_and_a_report(cell):
    status, outputs = cell("%%pipestats\nfor x in DataLoader(Samples(0, -1), 4): {}[0]")
    assert status == "error"
    assert [one["ename"] for one in outputs["error"] if one["traceback"]] == ["KeyError"]
    assert "KeyError" in outputs["display_data"][0]["data"]["text/plain"]


def test_an_unknown_option_runs_nothing(cell):
    status, outputs = cell("%%pipestats --chek\nprint('ran')")
    assert status == "error"
    assert [one["text"] for one in outputs["stream"]] == [
        "UsageError: %%pipestats takes only --check, not --chek\n"
    ]
