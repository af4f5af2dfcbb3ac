"""Every form of the report says what an adapter's tags stand for."""

import html
import json

import pytest

import pipestats as ps
from pipestats.adapters import Adapter, naming
from pipestats.stats.description import Description

# As in an adapter, the call comes from a file of pipestats.
NAME = compile("self.names = naming.naming()", naming.__file__, "exec")


class Thing:
    def __init__(self):
        self.names = {}
        exec(NAME, {"self": self, "naming": naming})


class Special(Thing):
    def __init__(self):
        super().__init__()


def make():
    thing = Thing()
    return thing


def val_things():
    return make()


def test_an_object_is_named_after_its_variable_or_the_function_that_returned_it():
    trainloader = Special()
    plain = make()
    plain.test_set = Thing()
    train_eval = Thing()
    interval = Thing()
    other = val_things()
    found = trainloader, plain, plain.test_set, train_eval, interval, other, Thing()
    assert [(one.names.get("source"), one.names.get("purpose")) for one in found] == [
        ("trainloader", "training"),
        ("plain", ""),
        ("plain.test_set", "test"),
        ("train_eval", ""),
        ("interval", ""),
        ("val_things", "validation"),
        (None, None),
    ]
    assert other.names["place"] == f"test_descriptions.py:{val_things.__code__.co_firstlineno + 1}"


def test_a_saved_run_keeps_descriptions_and_notes_and_judges_the_other_loop(clock):
    with ps.auto() as stats:
        for tag, wait, work in (("a", 0.001, 0.1), ("b", 0.02, 0.001)):
            Adapter().describe(tag, "Rows of 30", source=f"{tag}_rows", place="job.py:3")
            for _ in ps.watch(clock.paced(wait, range(30)), tag):
                clock.sleep(work)
        Adapter().describe("b", purpose="validation")
        Adapter().describe("", note="This version is unknown.")
    report = ps.report(ps.Snapshot.from_json(stats.snapshot().to_json()), root="a")
    said = (
        "This version is unknown.",
        '"a" is a_rows (job.py:3): Rows of 30.',
        '"b" is b_rows (validation, job.py:3): Rows of 30. It is input-bound, at "b".',
    )
    assert tuple(json.loads(report.to_json())["advice"][-3:]) == said
    for form in (" ".join(str(report).split()), html.unescape(report.to_html())):
        assert all(sentence in form for sentence in said)


def test_a_variable_that_is_named_like_its_tag_is_not_repeated():
    with ps.auto() as stats:
        Adapter().describe("loader", "Rows", source="loader", place="job.py:3")
        list(ps.watch(range(3), "loader"))
    assert ps.report(stats).advice[-1] == '"loader" is Rows (made at job.py:3).'


def test_loaders_are_told_apart_also_after_a_reset():
    loader_class = pytest.importorskip("torch.utils.data").DataLoader
    with ps.auto() as stats:
        train_loader = loader_class(range(8))
        valid = loader_class(range(4))
        list(train_loader), list(valid)
        ps.reset()
        list(valid)
    said = ps.report(stats).advice[-1]
    assert said.startswith('"loader2" is valid (validation, test_descriptions.py:')


def test_a_loader_that_a_library_makes_is_named_after_the_users_or_its_own_method():
    data = pytest.importorskip("torch.utils.data")
    library = {"DataLoader": data.DataLoader}
    source = "def get_eval_dataloader(d): return [DataLoader(d)]\n"
    source += "def prepare(loader): return [DataLoader(loader.dataset)]"
    exec(compile(source, "/site-packages/trainer.py", "exec"), library)
    one, shared, other = (data.Subset(range(9), range(n)) for n in (3, 4, 5))
    with ps.auto() as stats:
        train_loader = data.DataLoader(one)
        val_loader = data.DataLoader(shared)
        test_loader = data.DataLoader(shared)
        made = library["prepare"](train_loader) + library["prepare"](val_loader)
        made += library["get_eval_dataloader"](other)
        for loader in (*made, data.DataLoader(one), test_loader):
            list(loader)
    found = [stats.snapshot()[f"loader{n}"].section(Description) for n in ("", 2, 3, 4, 5)]
    sources = ["train_loader", "", "get_eval_dataloader", "", "test_loader"]
    assert [one.source for one in found] == sources
