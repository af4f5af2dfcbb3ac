"""`pipestats run` on scripts with real DataLoaders. Few, since each process imports torch."""

import sys
from pathlib import Path

import pytest

import pipestats as ps
from tests.cli.conftest import PIPESTATS, execute, write

pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("quick_torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_images.py"

SCRIPT = """
    import gc, multiprocessing, os, sys
    assert "torch" not in sys.modules
    import torch
    from torch.utils.data import DataLoader, Dataset, default_collate

    def jitter(x):
        return x + torch.rand(())

    class Logarithms(Dataset):
        def __init__(self, length):
            self.length, self.transforms = length, [torch.tensor, torch.log, jitter]
        def __len__(self):
            return self.length
        def __getitem__(self, index):
            x = abs(index - 5.0)
            for transform in self.transforms:
                x = transform(x)
            return x

    if __name__ == "__main__":
        gc.disable()
        torch.manual_seed(0)
        data = Logarithms(10)
        train = DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True,
                           multiprocessing_context=sys.argv[1])
        for epoch in range(2):
            print(list(train), list(DataLoader(Logarithms(3), 2)))
        print(type(train) is DataLoader, train.dataset is data, train.collate_fn is default_collate)
        print(data.transforms[2] is jitter, type(sys.modules[DataLoader.__module__].__loader__))
        del train
        for batch in DataLoader(range(99), num_workers=1, multiprocessing_context="fork"):
            break
        print(multiprocessing.active_children(), torch.rand(()))
        from pipestats.integrations.torch import instrument
        list(instrument(DataLoader(range(7)), "own"))
"""


def test_the_script_behaves_as_under_python_and_each_loader_is_measured(home):
    write(home / "job.py", SCRIPT)
    # Workers are seeded alike under any start method, and a fork saves an import of torch.
    plain = execute(sys.executable, "job.py", "fork")
    done = execute(*PIPESTATS, "run", "--nan", "--save", "run.json", "job.py", "spawn")
    assert (plain.returncode, done.returncode) == (0, 0), plain.stderr + done.stderr
    assert done.stdout == plain.stdout
    assert "True True True" in done.stdout
    snapshot = ps.Snapshot.from_json((home / "run.json").read_bytes())
    counts = {tag: stage.elements for tag, stage in snapshot.items()}
    for tag, batches, samples in (("loader", 6, 20), ("loader2", 4, 6)):
        assert (counts[tag], counts[f"{tag}/collate"]) == (batches, batches)
        parts = [counts[f"{tag}/{name}"] for name in ("fetch", "tensor", "log", "jitter")]
        assert [snapshot[tag].rows, *parts] == [samples] * 5
    assert (counts["loader3"], counts["own/fetch"], "loader4" in counts) == (1, 7, False)
    origin = ps.report(snapshot).nonfinite_origin
    assert (origin.tag, origin.index, origin.kind) == ("loader/log", 5, "inf")
    assert '"loader2" is Logarithms of 3 samples, first read at job.py:' in done.stderr


@pytest.mark.system
def test_the_examples_slow_transform_is_named(home):
    pytest.importorskip("PIL")
    assert "import pipestats" not in EXAMPLE.read_text()
    options = ("--epochs", "1", "--workers", "1")
    done = execute(*PIPESTATS, "run", "--save", "run.json", str(EXAMPLE), *options)
    assert done.stdout.startswith("epoch 1: loss"), done.stderr
    report = ps.report(ps.Snapshot.from_json((home / "run.json").read_bytes()))
    assert (report.verdict, report.bottleneck) == ("input-bound", "loader/Denoise")
    assert str(report) in done.stderr


def test_loaders_that_a_thread_reads_each_get_a_verdict(home):
    source = """
    import threading, time
    from torch.utils.data import DataLoader

    def read():
        both = [DataLoader(range(n), collate_fn=lambda b: time.sleep(0.03) or b) for n in (20, 6)]
        for loader in both:
            list(loader)

    threading.Thread(target=read).start()
    """
    write(home / "job.py", source)
    said = " ".join(execute(*PIPESTATS, "run", "job.py").stderr.split())
    assert said.startswith('INPUT-BOUND: the loop over "loader" waits')
    assert said.endswith('It is input-bound, at "loader2/collate".')


def test_loaders_from_one_place_are_one_but_splits_are_not_and_sizes_are_sampled(home):
    source = """
    from torch.utils.data import DataLoader

    def make(data):
        return DataLoader(data, 2, collate_fn=len)

    for n in range(30):
        list(make(range(n + 1)))
    for loader in [make(range(n + 1)) for n in range(20)]:
        list(loader)
    splits = {name: make(range(n)) for name, n in (("train", 8), ("val", 4))}
    for loader in splits.values():
        list(loader)
    list(make([[[n, "a"] for n in range(500)]] * 400))
    """
    write(home / "job.py", source)
    for options, all_sized in (((), False), (("--exact",), True)):
        done = execute(*PIPESTATS, "run", *options, "--save", "run.json", "job.py")
        snapshot = ps.Snapshot.from_json((home / "run.json").read_bytes())
        samples = [stage.elements for tag, stage in snapshot.items() if tag.endswith("fetch")]
        assert samples == [465, 210, 8, 4, 400]
        assert (snapshot["loader5/fetch"].unsized == 0) == all_sized
        said = " ".join(done.stderr.split())
        assert '"loader" is make (job.py:5): 30 loaders of range, first read at job.py:8' in said
        assert "Warning" not in done.stderr


def test_ranks_agree_on_tags_though_only_one_validates(home):
    source = """
    import os
    from torch.utils.data import DataLoader

    val_loader = DataLoader(range(3))
    train_loader = DataLoader(range(5))
    for rank in (0, 1):
        if not os.fork():
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            for loader in [val_loader, train_loader][rank:]:
                list(loader)
            os._exit(0)
        os.wait()
    """
    write(home / "job.py", source)
    done = execute(*PIPESTATS, "run", "--save", "run.json", "job.py")
    snapshot = ps.Snapshot.from_json((home / "run.json").read_bytes())
    assert (snapshot["loader"].elements, snapshot["loader2"].elements) == (3, 10)
    assert '"loader" is val_loader' in done.stderr
