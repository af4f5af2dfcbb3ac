"""Streams with a planted fault in their data, and healthy ones."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import data_sources as real
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import DataLoader

import pipestats as ps

BATCH = {"flights": 2000, "weather": 500, "planes": 100, "airports": 50}
FAULTY_ROWS = 80_000


class Case(NamedTuple):
    name: str
    elements: Iterable  # A DataLoader is read as one that trains.
    field: str | None = None  # It is None in a healthy stream.
    index: int | None = None  # It is None where the fault is in the whole stream.
    expect: dict | None = None
    baseline: list | None = None  # The elements of an earlier run, from which it must not drift.


def nulls(column):
    return pa.nulls(len(column), column.type)


def half_null(column):
    return pc.if_else(np.arange(len(column)) % 2 == 0, nulls(column), column)


def text(column):
    return column.cast("string")


def units(factor, offset=0):
    def convert(column):
        converted = pc.add(pc.multiply(column.cast("float64"), factor), offset)
        return converted.cast(column.type, safe=False)

    return convert


def gaps_as(placeholder):
    return lambda column: column.fill_null(placeholder)


# Each has a table, a column, the fault, and a change to the column. None removes the column.
TABLE_FAULTS = (
    ("flights", "arr_delay", "turns null", nulls),
    ("flights", "tailnum", "turns half null", half_null),
    ("flights", "dest", "vanishes", None),
    ("flights", "gate", "appears", text),
    ("flights", "flight", "turns to text", text),
    ("flights", "time_hour", "turns to text", text),
    ("flights", "air_time", "in seconds", units(60)),
    ("flights", "distance", "in metres", units(1609.344)),
    ("flights", "dep_time", "has 999999 for gaps", gaps_as(999_999)),
    ("weather", "humid", "turns null", nulls),
    ("weather", "visib", "vanishes", None),
    ("weather", "pressure", "in pascals", units(100)),
    ("weather", "humid", "as a fraction", units(0.01)),
    ("weather", "temp", "in Celsius", units(5 / 9, -160 / 9)),
    ("weather", "wind_gust", "has -9999 for gaps", gaps_as(-9999)),
    ("planes", "manufacturer", "turns null", nulls),
    ("planes", "seats", "turns to text", text),
    ("planes", "year", "has 0 for gaps", gaps_as(0)),
    ("airports", "lat", "in microdegrees", units(1e6)),
    ("airports", "tzone", "vanishes", None),
)


def _spoilt(batch, name, change):
    if change is None:
        return batch.drop_columns(name)
    if name not in batch.schema.names:
        return batch.append_column(name, change(batch[0]))
    return batch.set_column(batch.schema.get_field_index(name), name, change(batch[name]))


def _first_change(before, after, name, form):
    """The first element that differs. A null that stays null is no change."""
    count = 0
    for old, new in zip(before, after, strict=True):
        if not old.equals(new):
            if form != "rows":
                return count
            pairs = enumerate(zip(old.to_pylist(), new.to_pylist(), strict=True))
            return count + next(n for n, (a, b) in pairs if a.get(name, ...) != b.get(name, ...))
        count += len(old) if form == "rows" else 1
    raise ValueError(f"The fault in {name} changes nothing.")


def table_faults(rng):
    """Each begins part of the way through a table in file order, and lasts."""
    for (table, name, fault, change), form in product(TABLE_FAULTS, real.FORMS):
        rows = real.MOST_ROWS if form == "rows" else FAULTY_ROWS
        before = real.table(table, rows=rows).to_batches(BATCH[table])
        start = int(len(before) * rng.uniform(0.3, 0.8))
        after = before[:start] + [_spoilt(batch, name, change) for batch in before[start:]]
        index = _first_change(before, after, name, form)
        yield Case(f"{table}, {form}: {name} {fault}", real.in_form(after, form), name, index)


def _planted(rng, name, elements, field, change, lasts=False):
    elements = list(elements)
    start = int(len(elements) * rng.uniform(0.3 if lasts else 0, 0.8))
    for n in range(start, len(elements) if lasts else start + 1):
        sample = {**elements[n], field: change and change(elements[n][field])}
        elements[n] = {key: value for key, value in sample.items() if value is not None}
    return Case(f"{name}, {'from then on' if lasts else 'once'}", elements, field, start)


IMAGE_FAULTS = (
    ("left at 0-255", "image", lambda image: image * 255),
    ("left as uint8", "image", lambda image: (image * 255).astype("u1")),
    ("as float64", "image", lambda image: image.astype("f8")),
    ("in grayscale", "image", lambda image: image.mean(-1)),
    ("with alpha", "image", lambda image: np.concatenate([image, image[..., :1] ** 0], -1)),
    ("not resized", "image", lambda image: image.repeat(2, -2)),
    ("with a label as text", "label", lambda label: np.asarray(label).astype(str).tolist()),
    ("with no label", "label", None),
)


def image_faults(rng):
    for fault, field, change in IMAGE_FAULTS:
        samples = list(map(real.scaled, real.crops(rng)))
        yield _planted(rng, f"photographs {fault}", samples, field, change)
        batches = real.stacked(samples, 8)
        yield _planted(rng, f"photograph batches {fault}", batches, field, change, lasts=True)
    samples = map(real.normalized, real.crops(rng))
    yield _planted(rng, "normalized ones left at 0-255", samples, "image", lambda x: x * 57 + 115)
    yield _planted(rng, "digits left at 0-16", real.digits(rng), "image", lambda x: x * 16)
    yield _planted(rng, "digits flattened", real.digits(rng), "image", np.ravel)
    yield _planted(rng, "digits with the label 255", real.digits(rng), "label", lambda _: 255)
    for name, samples in ("digits", real.digits(rng)), ("photographs", real.crops(rng)):
        ordered = sorted(samples, key=lambda sample: sample["label"])
        samples = [{**sample, "image": sample["image"].copy()} for sample in ordered]
        yield Case(f"{name} sorted by label", DataLoader(samples, 16), "label")
        pairs = [tuple(sample.values()) for sample in samples]
        yield Case(f"{name} sorted by label, as pairs", DataLoader(pairs, 32), "[1]")


def _one_row_ignored(labels):
    return np.where(np.arange(len(labels))[:, None] == len(labels) // 2, -100, labels)


TOKEN_FAULTS = (
    ("a row's labels all ignored", "labels", _one_row_ignored, False),
    ("all labels ignored", "labels", lambda labels: np.full_like(labels, -100), True),
    ("ids as floats", "input_ids", lambda ids: ids.astype("f4"), False),
    ("no attention mask", "attention_mask", None, True),
    ("ids with one more axis", "input_ids", lambda ids: ids[:, None], False),
)


def token_faults(rng):
    for make, (fault, *how) in product((real.by_length, real.packed), TOKEN_FAULTS):
        yield _planted(rng, f"tokens, {make.__name__}: {fault}", make(rng, 8), *how)
    for width in (128, 512, None):
        batches = real.padded(real.texts(rng, width), 32, width)
        yield Case(f"tokens padded to {width or 'the longest'}", batches, "attention_mask")


def healthy_tables(rng):
    for size, form in product((1000, 4096, 10_000, 65_536), real.FORMS[:2]):
        batches = real.table("flights").to_batches(size)
        yield Case(f"flights in file order, {form} of {size}", real.in_form(batches, form))
    for size in (2000, 10_000, 50_000):
        yield Case(f"flights in file order, read_csv of {size}", real.chunks("flights", size))
    # February's part holds a blizzard that cancelled most flights for two days.
    for month, (form, size) in product((1, 2, 7, 12), (("rows", 1000), ("arrow", 128))):
        part = real.table("flights").filter(pc.field("month") == month)[: real.MOST_ROWS]
        name = f"flights of month {month} in file order, {form}"
        yield Case(name, real.in_form(part.combine_chunks().to_batches(size), form))
    for turn, size, form in product(range(2), (32, 256, 1000, 10_000), real.FORMS):
        rows = min(size * 60 + 7, real.MOST_ROWS if form == "rows" else 150_000)
        batches = real.table("flights", rng, rows).to_batches(size)
        yield Case(f"flights shuffled {turn}, {form} of {size}", real.in_form(batches, form))
    for table in ("weather", "planes", "airports"):
        sizes = BATCH[table] // 2, BATCH[table] * 4
        for order, shuffle in ("in file order", None), ("shuffled", rng):
            for form, size in (*product(real.FORMS[:2], sizes), ("rows", 1000)):
                batches = real.table(table, shuffle).to_batches(size)
                yield Case(f"{table} {order}, {form} of {size}", real.in_form(batches, form))
        for size in sizes:
            yield Case(f"{table} in file order, read_csv of {size}", real.chunks(table, size))


def healthy_sorted_tables(rng):
    keys = [("planes", key) for key in ("seats", "year", "speed")]
    keys += [("weather", key) for key in ("pressure", "wind_gust")]
    for (table, key), order in product(keys, ("ascending", "descending")):
        whole = real.table(table).sort_by([(key, order)]).combine_chunks()
        if table == "weather":  # One of its wind speeds is a real fault, of 1,048 miles an hour.
            whole = whole.drop_columns("wind_speed")
        for form, size in ("arrow", BATCH[table] // 4), ("rows", 1000):
            batches = real.in_form(whole.to_batches(size), form)
            yield Case(f"{table} sorted by {key}, {order}, {form}", batches)
    flights = real.table("flights", rng, 30_000)
    hidden = ("carrier", "origin", "dest", "month", "hour", "tailnum")
    for key, name in product(hidden, ("dep_delay", "arr_delay", "distance", "air_time")):
        whole = flights.sort_by(key).select([name]).combine_chunks().to_batches(1000)
        yield Case(f"the start of {name} sorted by a hidden {key}", whole[:3], baseline=whole)


def healthy_rules(rng):
    rows = real.table("planes", rng).to_pylist()
    gaps_first = sorted(rows, key=lambda row: row["year"] is not None)
    yield Case(
        "rules: gaps come first", gaps_first, expect={"year": ps.Expect(max_null_share=0.03)}
    )
    sparse = [{key: row[key] for key in ("seats", "speed") if row[key]} for row in rows]
    yield Case("rules: a rare key", sparse, expect={"speed": ps.Expect(min=50)})
    nearly_all = [{key: row[key] for key in ("seats", "year") if row[key]} for row in rows]
    yield Case("rules: a key that 2% lack", nearly_all, expect={"year": ps.Expect(min=1900)})


def healthy_images(rng):
    for prepare in (dict, real.scaled, real.normalized):
        name = f"photographs, {prepare.__name__}"
        yield Case(name, map(prepare, real.crops(rng)))
        yield Case(f"{name}, of many sizes", map(prepare, real.crops(rng, sides=(24, 64))))
        yield Case(f"{name}, last batch short", real.stacked(map(prepare, real.crops(rng)), 13))
    yield Case("digits", real.digits())
    yield Case("digits with sorted ids", [{**s, "id": n} for n, s in enumerate(real.digits(rng))])
    for size in (4, 32, 128):
        yield Case(f"digits train in file order, in {size}s", DataLoader(real.digits(), size))
        yield Case(f"digits train shuffled, in {size}s", DataLoader(real.digits(rng), size))


def healthy_tokens(rng):
    for make, size in product((real.by_length, real.packed), (1, 8, 32)):
        yield Case(f"tokens, {make.__name__}, in {size}s", make(rng, size))
    yield Case("tokens from short to long", real.padded(sorted(real.texts(rng, 256), key=len), 8))
    yield Case("tokens cut to 16", real.padded(real.texts(rng, 16), 8, 16))
    yield Case("token lists", [{"input_ids": ids, "length": len(ids)} for ids in real.texts(rng)])
    yield Case("token arrays", map(np.array, real.texts(rng)))
    yield Case("token lists in Arrow", pa.table({"input_ids": real.texts(rng)}).to_batches(32))


FAULTS = (table_faults, image_faults, token_faults)
HEALTHY = (healthy_tables, healthy_sorted_tables, healthy_rules, healthy_images, healthy_tokens)
