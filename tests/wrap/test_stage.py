import abc
import asyncio
import contextlib
import copy
import functools
import inspect
import math
import typing
from pathlib import Path

import numpy as np
import pytest

import pipestats as ps

pytestmark = pytest.mark.usefixtures("either_path")


@pytest.fixture
def stage(agg):
    return lambda fn, tag="s", **options: ps.stage(fn, tag, aggregator=agg, **options)


def scale(x: "Path | float", /, by: int = 2, *, self=None, wrapper=None) -> "float":
    """Multiplies."""
    return x * by


def test_a_function_looks_the_same(stage):
    staged = stage(scale)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__"):
        assert getattr(staged, name) == getattr(scale, name)
    for look in (inspect.signature, inspect.getfullargspec, inspect.getsource, inspect.isroutine):
        assert look(staged) == look(scale)
    assert typing.get_type_hints(staged) == {"x": Path | float, "by": int, "return": float}
    assert ps.unwrap(staged) is inspect.unwrap(staged) is scale
    assert copy.copy(staged) is copy.deepcopy(staged) is staged


def test_arguments_results_and_errors_pass(stage, stats):
    staged = stage(scale)
    assert [staged(n, by=3, self=1, wrapper=2) for n in range(700)] == list(range(0, 2100, 3))
    with pytest.raises(TypeError, match="NoneType"):
        staged(None)
    assert (stats().elements, stats().errors) == (700, 1)


def test_stop_iteration_from_a_function_is_an_error(stage, stats):
    with pytest.raises(StopIteration):
        stage(next)(iter(()))
    assert (stats().elements, stats().errors) == (0, 1)


def test_the_decorator_forms(agg, stats):
    assert ps.stage("s", aggregator=agg)(scale)(1) == ps.stage(tag="s", aggregator=agg)(scale)(1)
    assert stats().elements == 2


def test_methods_of_every_kind(agg, stats):
    staged = ps.stage("s", aggregator=agg, size=None)

    class Base:
        builtin = staged(len)

        @staged
        def plain(self, x):
            return self, x

        @staged
        @staticmethod
        def static_inside(x):
            return x

        @staticmethod
        @staged
        def static_outside(x):
            return x

        @staged
        @classmethod
        def class_inside(cls, x):
            return cls, x

        @classmethod
        @staged
        def class_outside(cls, x):
            return cls, x

        @property
        @staged
        def value(self):
            return 5

    class Child(Base):
        @staged
        @staged
        def plain(self, x):
            return super().plain(x + 1)

    child = Child()
    assert child.plain(1) == Base.plain(child, 2) == (child, 2)
    assert str(inspect.signature(child.plain)) == "(x)"
    assert child.plain == child.plain
    for owner in (Child, child):
        assert owner.static_inside(1) == owner.static_outside(1) == 1
        assert owner.class_inside(1) == owner.class_outside(1) == (Child, 1)
    assert (child.value, child.builtin("ab")) == (5, 2)
    assert stats().elements == 14


def test_an_abstract_method_stays_abstract(stage):
    class Base(abc.ABC):
        @stage
        @abc.abstractmethod
        def read(self): ...

    assert Base.__abstractmethods__ == {"read"}


def test_a_method_of_a_pydantic_model(stage, stats):
    pydantic = pytest.importorskip("pydantic")

    class Model(pydantic.BaseModel):
        x: int
        double = stage(lambda self: 2 * self.x)

    assert (Model(x=2).double(), stats().elements) == (4, 1)


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, x: float) -> float:
        return x + self.by

    def moved(self, by):
        self.by += by
        return self


def test_a_callable_object_keeps_its_type_and_state(stage, stats):
    original = Shift(1)
    staged = stage(original)
    staged.by = 2
    assert isinstance(staged, Shift)
    assert inspect.signature(staged) == inspect.signature(original)
    assert (staged(1), staged.moved(1).by, staged.moved(0)(1)) == (3, 3, 4)
    assert (copy.deepcopy(staged).moved(10)(1), original.by) == (14, 3)
    assert stats().elements == 3


def test_a_bound_method_follows_its_object_through_deepcopy(stage, stats):
    original = Shift(1)
    original.apply = stage(original.__call__)
    assert str(inspect.signature(original.apply)) == "(x: float) -> float"
    assert (copy.deepcopy(original).moved(5).apply(0), original.apply(0)) == (6, 1)
    assert stats().elements == 2


def test_partials(stage, stats):
    staged = stage(functools.partial(scale, by=3))
    assert (staged.func, staged.keywords) == (scale, {"by": 3})
    assert inspect.signature(staged).parameters["by"].default == 3
    assert staged(1) == functools.partial(staged, 1)() == functools.partial(stage(scale), 1, 3)()
    assert stats().elements == 3


def test_a_class_and_a_ufunc(stage, stats):
    build, add = stage(dict), stage(np.add)
    assert isinstance(build(a=1), build)
    assert build.fromkeys("a") == {"a": None}
    assert (add(1, 2), add.reduce([1, 2]), add.__name__) == (3, 3, "add")
    assert stats().elements == 2


def test_lru_cache_inside_and_outside(stage, stats):
    inside, outside = stage(functools.lru_cache(scale), "all"), functools.lru_cache(stage(scale))
    assert [inside(1), inside(1), outside(1), outside(1)] == [2] * 4
    assert (inside.cache_info().hits, inside.cache_parameters()["maxsize"]) == (1, 128)
    assert (stats("all").elements, stats().elements) == (2, 1)


def test_a_decorator_that_binds_in_its_own_way(stage, stats):
    class Binding:
        def __init__(self, fn):
            self.fn = fn

        def __call__(self, *args):
            return self.fn(*args)

        def __get__(self, instance, owner=None):
            return functools.partial(self.fn, "bound")

    class Owner:
        method = stage(Binding(lambda first, second: first + second))

    assert (Owner().method("!"), stats().elements) == ("bound!", 1)


def test_recursion_counts_every_call(stage, stats):
    fib = stage(lambda n: n if n < 2 else fib(n - 1) + fib(n - 2))
    assert (fib(15), stats().elements) == (610, 1973)


def test_stacked_stages_each_count(stage, stats):
    staged = stage(stage(scale, "inner"), "outer")
    assert (staged(2), staged.__name__) == (4, "scale")
    assert inspect.signature(staged) == inspect.signature(scale)
    assert (stats("inner").elements, stats("outer").elements) == (1, 1)


async def fetch(size, function=None):
    await asyncio.sleep(0)
    return bytes(size)


class Fetcher:
    async def __call__(self, size, function=None):
        return await fetch(size)


@pytest.mark.parametrize(
    "fn",
    [fetch, functools.partial(fetch), Fetcher(), Fetcher().__call__, functools.partial(Fetcher())],
    ids=["function", "partial", "object", "method", "partial of an object"],
)
def test_a_coroutine_function_is_awaited(fn, stage, stats):
    staged = stage(stage(fn, "inner"))

    async def main():
        calls = (staged(size, function=1) for size in (1, 2, -1))
        return await asyncio.gather(*map(asyncio.create_task, calls), return_exceptions=True)

    assert inspect.iscoroutinefunction(staged) == inspect.iscoroutinefunction(fn)
    *results, error = asyncio.run(main())
    assert (results, type(error)) == ([bytes(1), bytes(2)], ValueError)
    for tag in ("inner", "s"):
        assert (stats(tag).size_bytes.sum, stats(tag).elements, stats(tag).errors) == (3, 2, 1)


def test_a_forgotten_await_names_the_function(stage):
    with pytest.warns(RuntimeWarning, match="'fetch' was never awaited"):
        stage(fetch)(1)


def test_a_generator_functions_output_is_watched(stage, stats):
    def values(last):
        yield 0.0
        yield last
        return "done"

    staged = stage(values, on_nonfinite="count")
    assert inspect.isgeneratorfunction(staged)
    assert list(staged(1.0)) == [0.0, 1.0]
    generator = staged(math.inf)
    assert [next(generator), generator.send(None)] == [0.0, math.inf]
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    assert (stats().elements, stats().errors, stats().first_nonfinite.index) == (4, 0, 1)


def test_an_async_generator_function(stage, stats):
    async def values():
        yield b"ab"

    async def main():
        return [value async for value in staged()]

    staged = stage(values)
    assert inspect.isasyncgenfunction(staged)
    assert (asyncio.run(main()), stats().size_bytes.sum) == ([b"ab"], 2)


def test_a_generator_under_contextmanager(stage, stats):
    def forgiving():
        with contextlib.suppress(KeyError):
            yield 1

    with contextlib.contextmanager(stage(forgiving))():
        raise KeyError
    assert (stats().elements, stats().errors) == (1, 0)


def test_a_method_that_goes_around_the_call_is_named(stage, agg):
    stage(np.add).reduce([1, 2])
    assert ".reduce" in str(ps.report(aggregator=agg))
