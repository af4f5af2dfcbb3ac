"""Async iterables and generators."""

import asyncio
import inspect
import math

import pytest

from tests.wrap.sources import Rewinding


async def aecho(log):
    try:
        while True:
            log.append((yield len(log)))
    except KeyError:
        yield "caught"
    finally:
        log.append("finally")


def test_an_async_generator_gets_asend_athrow_and_aclose(watch, stats):
    async def drive(generator):
        assert inspect.isasyncgen(generator)
        seen = [await anext(generator), await generator.asend("a")]
        seen.append(await generator.athrow(KeyError()))
        await generator.aclose()
        return [*seen, await anext(generator, "end")]

    log = []
    assert asyncio.run(drive(watch(aecho(log)))) == [0, 1, "caught", "end"]
    assert log == ["a", "finally"]
    assert (stats().elements, stats().errors) == (3, 0)


class Feed:
    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass

    async def __aiter__(self):
        for value in (0.0, 1.0, math.inf):
            await asyncio.sleep(0)
            yield value


class TwoFaced(Rewinding):
    def __aiter__(self):
        return iter(self)

    async def __anext__(self):
        if (value := next(self, None)) is None:
            raise StopAsyncIteration
        return value


@pytest.mark.parametrize("make", [Feed, lambda: TwoFaced([0.0, 1.0, math.inf])])
def test_an_async_iterable_gives_every_pass(make, watch, stats):
    async def twice(source):
        return [value for _ in range(2) async for value in source]

    assert asyncio.run(twice(watch(make(), on_nonfinite="count"))) == [0.0, 1.0, math.inf] * 2
    assert (stats().elements, stats().errors) == (6, 0)
    assert [finding.index for finding in stats().findings] == [2, 2]


def test_an_async_context_manager_gives_the_wrapper(watch, stats):
    async def read():
        async with watch(Feed()) as feed:
            assert not hasattr(feed, "__iter__")
            return [value async for value in feed]

    assert len(asyncio.run(read())) == stats().elements == 3


def test_cancelling_reaches_the_source_and_is_no_error(watch, stats):
    log = []

    async def stuck():
        try:
            yield await asyncio.Event().wait()
        except asyncio.CancelledError:
            log.append("cancelled")
            raise

    async def give_up():
        task = asyncio.ensure_future(anext(watch(stuck())))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(give_up())
    assert (log, stats().elements, stats().errors) == (["cancelled"], 0, 0)
