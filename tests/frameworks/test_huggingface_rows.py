"""The rows and batches of `datasets`, changed in place by a mapped function and returned."""

import pytest

import pipestats as ps
from tests.measure.helpers import INF, NAN

datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.filterwarnings("error::pipestats.PipestatsWarning")


@pytest.fixture
def data():
    columns = {
        "read": ([1.0, 2.0], datasets.Value("float64")),
        "gone": ([NAN, NAN], datasets.Value("float64")),
        "narrow": ([[0.0], [0.0, INF]], datasets.List(datasets.Value("float32"))),
        "text": (["é", None], datasets.Value("string")),
        "grid": ([[[1, 2]], [[3, 4]]], datasets.Array2D((1, 2), "float32")),
        # Decoding these would raise.
        "image": ([{"bytes": b"no image", "path": "a"}] * 2, datasets.Image()),
    }
    features = datasets.Features({name: kind for name, (_, kind) in columns.items()})
    return datasets.Dataset.from_dict({k: v for k, (v, _) in columns.items()}, features)


@pytest.mark.parametrize(
    ("batched", "paths"), [(False, ["new", "narrow[1]"]), (True, ["narrow[1][1]"])]
)
def test_a_row_or_batch_is_measured_and_left_as_it_was(agg, stats, data, batched, paths):
    returned = []

    def change(x):
        x["new"] = [NAN for _ in x["read"]] if batched else x["read"] * NAN
        del x["gone"]
        returned.append(x)
        return x

    stage = ps.stage(change, "s", aggregator=agg, on_nonfinite="count")
    watched, plain = (data.map(f, batched=batched, new_fingerprint="a") for f in (stage, change))
    assert all(x.keys_to_format == {"narrow", "text", "grid", "image"} for x in returned)
    assert watched.features == plain.features
    assert str(watched.data.table.to_pydict()) == str(plain.data.table.to_pydict())
    found = stats()
    assert (found.nan, found.inf, found.nulls, found.unscanned, found.unsized) == (2, 1, 1, 0, 0)
    assert [finding.path for finding in found.findings] == paths
    assert found.size_bytes.sum == 16 + 12 + 2 + 16 + 18 + 16


def test_a_compose_that_set_transforms_function_uses_is_found():
    from torch.utils.data import DataLoader

    from tests.adapters.test_global_transforms import prepare

    rows = datasets.Dataset.from_dict({"x": [0, 1, 2, 3]})
    rows.set_transform(lambda batch: {"x": prepare(batch["x"])})
    with ps.auto() as stats:
        (batch,) = DataLoader(rows, 4)
    assert batch["x"].tolist() == [0, -2, -4, -6]
    assert stats.snapshot()["loader/Double"].elements == 4


def test_the_librarys_own_use_of_arrow_and_pandas_makes_no_stage(tmp_path):
    rows = datasets.Dataset.from_dict({"x": list(range(8))})
    with ps.auto() as stats:
        for form in ("csv", "parquet"):
            getattr(rows.map(lambda row: row), f"to_{form}")(path := str(tmp_path / f"a.{form}"))
            read = getattr(datasets.Dataset, f"from_{form}")(path, cache_dir=str(tmp_path))
            assert len(read) == 8
    assert not stats.snapshot()
