"""A batch that can only be clean isn't scanned again, and the counts stay exact."""

import math

import pytest

import pipestats as ps
from pipestats import measure
from pipestats.integrations.torch import instrument

torch = pytest.importorskip("torch")
data = torch.utils.data
STAGES = "train/fetch", "train/collate", "train"


def samples(bad=()):
    return [torch.full((3,), math.nan if n in bad else 1.0) for n in range(40)]


def spoiling(batch):
    return torch.stack(batch) / (len(batch) - 4)  # Only the last, short batch divides by 0.


def counts(agg, dataset, **options):
    loader = data.DataLoader(dataset, 6, **options)
    list(instrument(loader, "train", aggregator=agg, on_nonfinite="count"))
    snapshot = agg.snapshot()
    return [snapshot[tag].nan + snapshot[tag].inf for tag in STAGES]


@pytest.mark.parametrize(("collate", "batch_scans"), [(None, 0), (torch.stack, 7)])
def test_each_value_is_scanned_only_where_it_may_have_changed(
    agg, monkeypatch, collate, batch_scans
):
    ranks, scan = [], measure.scan_later
    monkeypatch.setattr(measure, "scan_later", lambda x: ranks.append(x.ndim) or scan(x))
    assert counts(agg, samples(), collate_fn=collate) == [0, 0, 0]
    assert (ranks.count(1), ranks.count(2)) == (40, batch_scans)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", [[0], [20, 39]])
def test_a_bad_sample_counts_in_each_later_stage(agg, workers, bad):
    assert counts(agg, samples(bad), num_workers=workers) == [3 * len(bad)] * 3
    assert ps.report(agg).nonfinite_origin.tag == "train/fetch"


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_collate_fn_spoils_counts_in_the_loader(agg, workers):
    assert counts(agg, samples(), num_workers=workers, collate_fn=spoiling) == [0, 12, 12]


def test_a_loader_that_changes_its_batches_is_scanned(agg):
    class Dividing(data.DataLoader):
        def __iter__(self):
            return (batch / 0 for batch in super().__iter__())

    list(instrument(Dividing(samples(), 6), "train", aggregator=agg, on_nonfinite="count"))
    assert [agg.snapshot()[tag].inf for tag in STAGES] == [0, 0, 120]
