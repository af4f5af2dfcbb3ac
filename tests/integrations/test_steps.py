"""The names and tags that adapters give to a pipeline's steps."""

import functools
import importlib

import pytest

import pipestats as ps
from pipestats.adapters import Adapter, steps
from pipestats.adapters.import_hook import after_import
from pipestats.stats.description import Description


def is_english(example, secret=None):
    return True


class Tokenizer:
    def __call__(self, example):
        return example

    def encode(self, example):
        return example

    def __getattr__(self, name):
        raise AssertionError("naming a step ran the user's code")


class Pipeline:
    pass


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (None, "map"),
        (is_english, "map(is_english)"),
        (lambda example: example, "map(lambda)"),
        (functools.partial(is_english, secret="hunter2"), "map(is_english)"),
        (functools.cache(is_english), "map(is_english)"),
        (Tokenizer, "map(Tokenizer)"),
        (str.lower, "map(lower)"),
    ],
)
def test_a_step_is_named_after_its_function(function, name):
    assert steps.step_name("map", function) == name


def test_objects_methods_and_stages_are_named_without_running_their_code():
    functions = Tokenizer(), Tokenizer().encode, ps.stage(is_english, "own")
    assert steps.step_name("map", *functions) == "map(Tokenizer,encode,is_english)"


def test_pipelines_keep_their_tags_and_leave_them_to_the_next_epochs():
    def tags(pipeline):
        return steps.tags_of(adapter, pipeline, "stream", ["map", "map"])

    adapter, train, valid = Adapter(), Pipeline(), Pipeline()
    with ps.auto():
        assert tags(train) == ("stream", ["stream/map", "stream/map#2"])
        assert [tags(one).whole for one in (valid, train)] == ["stream2", "stream"]
        assert {tags(Pipeline()).whole for _ in range(20)} == {"stream3"}
        many = [Pipeline() for _ in range(100)]
        assert len({tags(one).whole for one in many}) == 8
        inside = ps.stage(tags, "loader/fetch")
        assert inside(train) == inside(train) == (None, ["loader/map", "loader/map#2"])
        assert inside(valid).steps == ["loader/map#3", "loader/map#4"]
        assert "test_steps.py" in str(ps.snapshot()["stream"].section(Description))
    with ps.auto():
        assert tags(valid).whole == "stream"


def test_a_projects_own_folders_may_have_the_libraries_names(tmp_path, monkeypatch):
    (tmp_path / "own_shards").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    cancel = after_import("own_shards", lambda module: None)
    try:
        assert list(importlib.import_module("own_shards").__path__)
    finally:
        cancel()


@pytest.mark.parametrize(("rows", "kept", "dropped"), [(200, 0, 1), (200, 1, 0), (20, 0, 0)])
def test_only_a_stage_that_lets_none_of_many_through_drops(agg, watch, rows, kept, dropped):
    source = watch(range(rows), "read")
    list(watch((number for number in source if number < kept), "filter"))
    assert [(p.kind, p.tag) for p in ps.report(agg).problems] == [("dropped", "filter")] * dropped
