"""Real ranks under torchrun, on loopback, of which one has a batch too many."""

import re

import pytest

from tests.frameworks.programs import run_source, torchrun

PROGRAM = """
import os, pathlib, subprocess, sys, time
import torch, torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
try:
    for batch in DataLoader(torch.ones(81 if rank == 0 else 80, 4), batch_size=8):
        model(batch).sum().backward()
except RuntimeError:
    sys.exit()  # Rank 1 has ended, and with it the hang.

top, shown = [sys.executable, "-m", "pipestats", "top", "--once", str(os.getpid())], ""
deadline = time.monotonic() + 120
while "probably hangs" not in " ".join(shown.split()) and time.monotonic() < deadline:
    shown = subprocess.run(top, capture_output=True, text=True).stdout
print(shown)
"""
RUN = ["-m", "pipestats", "run", "--watchdog", "0.5"]
EVIDENCE = '"loader" has at least 11 batches in a pass on rank 0, but 10 on rank 1'


@pytest.mark.parametrize("around", [True, False], ids=["around torchrun", "in each rank"])
def test_the_watchdog_top_and_the_report_name_the_hang(tmp_path, around):
    launcher = [*RUN, *torchrun(2)] if around else [*torchrun(2), *RUN]
    done = run_source(PROGRAM, tmp_path, launcher)
    top, log = (" ".join(text.split()) for text in (done.stdout, done.stderr))
    assert EVIDENCE in top and "probably hangs" in top
    assert log.count(f"pipestats: UNEVEN: {EVIDENCE}, and rank 0 has taken none") == 1
    assert re.search(f"(?<!pipestats: )UNEVEN: {EVIDENCE}", log)


def test_gather_tells_training_from_validation(tmp_path):
    program = """if True:
        import torch, torch.distributed as dist
        from torch.utils.data import DataLoader
        import pipestats as ps
        from pipestats.integrations.distributed import gather
        from pipestats.integrations.torch import instrument

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        with torch.no_grad():
            list(instrument(DataLoader(range(3 + rank)), "val"))
        print(f"validation: {gather().problems}")
        for _ in range(2):
            list(instrument(DataLoader(range(10 + rank)), "train"))
        print(*gather().problems)
        dist.destroy_process_group()
    """
    output = run_source(program, tmp_path, torchrun(2)).stdout
    assert output.count("validation: ()") == 2
    assert output.count('"train" has 11 batches in a pass on rank 1, but 10 on rank 0.') == 2
