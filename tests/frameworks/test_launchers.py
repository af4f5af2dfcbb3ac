"""`pipestats run` and `PIPESTATS_JOB` with the real launchers, on loopback."""

import collections
import json
import re
import sys

import pytest

import pipestats as ps
from tests.frameworks.programs import run_python, torchrun

RUN = ["-m", "pipestats", "run", "--save", "run.json"]

DATASET = """
import os, sys, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

class Samples(Dataset):
    def __init__(self, rank):
        self.delay = 0.08 * rank
    def __len__(self):
        return 64
    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.full((4,), index / 64)
"""

DDP = """
def main(rank, address=None):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for batch in DataLoader(Samples(rank), 4, num_workers=1, multiprocessing_context="fork"):
        model(batch).mean().backward()
    from pipestats.integrations.distributed import gather
    gathered = gather().snapshot
    if rank == 0:
        workers = sorted({lane.worker for lane in gathered.lanes})
        print("gathered", gathered["loader/fetch"].elements, *workers)
    dist.destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.spawn(main, ("file://" + os.path.abspath("meeting"),), nprocs=2)
"""

LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def train_dataloader(self):
        return DataLoader(Samples(self.global_rank), 2, shuffle=True)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

lightning.Trainer(
    max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", barebones=True
).fit(Model())
"""

# With --cpu it would need MPI. Here it starts the two processes through torch's launcher.
ACCELERATE = [
    *("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"),
    *("--main_process_ip=127.0.0.1", "--main_process_port=29617"),
]


def fetched(snapshot):
    counts = collections.Counter()
    for lane in snapshot["loader/fetch"].lanes:
        counts[lane.owner.rank] += lane.elements
    return counts


@pytest.mark.parametrize(
    "launcher", [torchrun(2), ACCELERATE, None], ids=["torchrun", "accelerate", "spawn"]
)
def test_one_report_in_which_the_slow_rank_sets_the_verdict(tmp_path, launcher):
    (tmp_path / "train.py").write_text(DATASET + DDP)
    done = run_python(
        [*RUN, *([sys.executable, *launcher] if launcher else []), "train.py"], tmp_path
    )
    assert "gathered 128 rank 0/main rank 0/worker 0 rank 1/main rank 1/worker 0" in done.stdout
    assert done.stderr.count("INPUT-BOUND") == 1 and "died" not in done.stderr, done.stderr
    report = ps.report(ps.Snapshot.from_json((tmp_path / "run.json").read_bytes()))
    assert (report.straggler, report.bottleneck) == ("rank 1", "loader/fetch")
    assert fetched(report.snapshot) == {0: 64, 1: 64}
    assert "duplicates" in [problem.kind for problem in report.problems]


def test_lightnings_own_launcher_loses_no_rank(tmp_path):
    (tmp_path / "train.py").write_text(DATASET + LIGHTNING)
    done = run_python([*RUN, "train.py"], tmp_path)
    assert done.stderr.count("INPUT-BOUND") == 1
    assert re.search(r"waits: rank 1 \d+% \(16 elements\), rank 0", " ".join(done.stderr.split()))
    report = ps.report(ps.Snapshot.from_json((tmp_path / "run.json").read_bytes()))
    assert (report.straggler, fetched(report.snapshot)) == ("rank 1", {0: 32, 1: 32})
    assert "duplicates" not in [problem.kind for problem in report.problems]


def test_a_command_for_each_rank_gives_files_that_merge(tmp_path):
    (tmp_path / "train.py").write_text(DATASET + DDP)
    done = run_python([*torchrun(2), *RUN, "train.py"], tmp_path)
    assert "\nrank 0:\n" in done.stderr and "\nrank 1:\n" in done.stderr
    merged = run_python(
        ["-m", "pipestats", "report", "--json", "run.0.json", "run.1.json"], tmp_path
    )
    report = json.loads(merged.stdout)
    assert report["straggler"] == "rank 1"
    assert "duplicates" in [problem["kind"] for problem in report["problems"]]


APP = """
import pipestats as ps
from pipestats.exporters.prometheus.aggregator import exporter_of

handle = ps.stage(lambda: None, "handle")

def app(environ, respond):
    handle()
    respond("200 OK", [])
    return [exporter_of(None, None).text()]
"""

CLIENT = """
import http.client, os, re, socket, subprocess, sys
listener = socket.create_server(("127.0.0.1", 0))
server = subprocess.Popen(
    [sys.executable, "-m", "gunicorn", f"-bfd://{listener.fileno()}", *sys.argv[1:], "app:app"],
    pass_fds=[listener.fileno()], env={**os.environ, "PIPESTATS_JOB": "web"},
)
for _ in range(12):
    connection = http.client.HTTPConnection(*listener.getsockname())
    connection.request("GET", "/")
    text = connection.getresponse().read().decode()
    print(re.search(r'pipestats_elements_total{tag="handle"} (\\d+)', text)[1])
server.terminate()
server.wait()
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_gunicorn_serves_one_rising_total_though_it_replaces_its_workers(tmp_path, workers):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "client.py").write_text(CLIENT)
    done = run_python(["client.py", f"--workers={workers}", "--max-requests=4"], tmp_path)
    assert list(map(int, done.stdout.split())) == list(range(1, 13))
