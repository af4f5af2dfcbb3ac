"""Random compositions of itertools give the same with wrappers as without, and exact counts."""

import collections
import copy
import functools
import io
import itertools as it
import operator
import random

import more_itertools as mi
import numpy as np
import pytest

import pipestats as ps
from pipestats.adapters.torch import Torch
from tests.wrap.sources import Copyable, Flaky, Rewinding, Squares

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Copying itertools warns.

CASES = 40  # for each source
LENGTH = 9


class Replaying:
    """Each pass is a real tee."""

    def __init__(self):
        self.rest = iter(range(LENGTH))

    def __iter__(self):
        self.rest, this_pass = it.tee(self.rest)
        return this_pass


class RewindingThrice(Rewinding):
    """Without a limit, `chunked` would rewind it for ever."""

    def __init__(self):
        super().__init__(range(LENGTH))
        self.rewinds = 0

    def __iter__(self):
        self.rewinds += 1
        return super().__iter__() if self.rewinds <= 3 else self


SOURCES = {
    "array": lambda: np.arange(LENGTH),
    "chain": lambda: it.chain(range(4), range(5)),
    "copyable": lambda: Copyable(LENGTH),
    "deque": lambda: collections.deque(range(LENGTH)),
    "dict": lambda: dict.fromkeys(range(LENGTH)),
    "empty": list,
    "enumerate": lambda: enumerate("abcdef"),
    "file": lambda: io.StringIO("a\n" * LENGTH),
    "filter": lambda: filter(None, range(LENGTH)),
    "flaky": Flaky,
    "generator": lambda: (n for n in range(LENGTH)),
    "islice": lambda: it.islice(it.count(), LENGTH),
    "list": lambda: list(range(LENGTH)),
    "list iterator": lambda: iter(list(range(LENGTH))),
    "map": lambda: map(str, range(LENGTH)),
    "map-style": lambda: Squares(LENGTH),
    "peekable": lambda: mi.peekable(range(LENGTH)),
    "range": lambda: range(LENGTH),
    "replaying": Replaying,
    "rewinding": RewindingThrice,
    "set": lambda: set(range(LENGTH)),
    "str": lambda: "abcdefghi",
    "tee": lambda: it.tee(range(LENGTH))[0],
    "zip": lambda: zip(range(LENGTH), strict=True),
}


def odd(element):
    return sum(repr(element).encode()) % 2


def look_ahead(source):
    """The recipe that reads a copy of a tee, and leaves the tee itself unread."""
    source = iter(source)
    return it.chain(it.islice(it.tee(source, 2)[1], 1), source)


STEPS = {
    "accumulate": lambda x: it.accumulate(x, lambda _, element: element),
    "adjacent": lambda x: mi.adjacent(odd, x),
    "always_iterable": mi.always_iterable,
    "always_reversible": mi.always_reversible,
    "bucket": lambda x: mi.bucket(x, odd)[1],
    "chunked": lambda x: mi.chunked(x, 2),
    "collapse": mi.collapse,
    "compress": lambda x: it.compress(x, it.cycle([1, 1, 0])),
    "copy": lambda x: copy.copy(iter(x)),
    "cycle": lambda x: it.islice(it.cycle(x), 12),
    "distribute": lambda x: it.chain(*mi.distribute(2, x)),
    "divide": lambda x: mi.divide(2, x)[1],
    "dropwhile": lambda x: it.dropwhile(odd, x),
    "groupby": lambda x: (list(group) for _, group in it.groupby(x, odd)),
    "ichunked": lambda x: it.chain.from_iterable(mi.ichunked(x, 2)),
    "interleave": lambda x: mi.interleave_longest(x, x),
    "islice": lambda x: it.islice(x, 1, 7, 2),
    "islice_extended": lambda x: mi.islice_extended(x, -4, None),
    "last": lambda x: [mi.last(x, None)],
    "list": list,
    "look ahead": look_ahead,
    "one tee": lambda x: it.tee(x, 1)[0],
    "pairwise": it.pairwise,
    "partition": lambda x: it.chain(*mi.partition(odd, x)),
    "peekable": mi.peekable,
    "product": lambda x: it.islice(it.product(x, "ab"), 9),
    "same twice": lambda x: zip(*[iter(x)] * 2, strict=False),
    "seekable": mi.seekable,
    "spy": lambda x: it.chain(*mi.spy(x, 2)),
    "stagger": mi.stagger,
    "tail": lambda x: mi.tail(3, x),
    "takewhile": lambda x: it.takewhile(odd, x),
    "tee in step": lambda x: zip(*it.tee(x), strict=False),
    "tee in turn": lambda x: it.chain(*it.tee(x, 3)),
    "twice": lambda x: it.chain(x, x),
    "unique": lambda x: mi.unique_everseen(x, repr),
    "unzip": lambda x: it.chain(*mi.unzip(enumerate(x))),
    "windowed": lambda x: mi.windowed(x, 2),
    "zip_longest": lambda x: it.zip_longest(x, range(3)),
}


def outcome(make, steps, wrap):
    """All that a consumer sees, if it goes on after errors. `wrap` is tried after each step."""
    seen = []
    try:
        stream = wrap(make(), 0)
        for place, step in enumerate(steps, 1):
            stream = wrap(STEPS[step](stream), place)
        stream = iter(stream)
    except Exception as error:
        return type(error)
    for _ in range(40):
        try:
            seen.append(repr(next(stream)))
        except Exception as error:
            seen.append(type(error))
    return seen


def count_by_hand(counts, source, place):
    """The plainest wrapper that can count, for what follows it to read no more and no less."""

    def counted(read):
        def method(self, *arguments):
            element = read(*arguments)
            counts[place] += not any(isinstance(one, slice) for one in arguments)
            return element

        return method

    def again(start):
        return lambda self: (
            self if (new := start(source)) is source else count_by_hand(counts, new, place)
        )

    def reduce(self, protocol):
        return count_by_hand, (counts, copy.copy(source), place)

    methods = {
        "__next__": counted(functools.partial(next, source)),
        "__getitem__": counted(functools.partial(operator.getitem, source)),
        "__len__": lambda self: len(source),
        "__iter__": again(iter),
        "__reversed__": again(reversed),
        "__copy__": lambda self: count_by_hand(counts, copy.copy(source), place),
        "__reduce_ex__": reduce,
    }
    if type(source) is type(it.tee(())[0]):  # Its copies share their elements, which count once.
        return it.tee(map(methods["__next__"], it.repeat(None)), 1)[0]
    body = {name: method for name, method in methods.items() if hasattr(type(source), name)}
    return type("Counted", (), {**body, "__class__": type(source)})()


def only_at(places, wrap):
    return lambda source, place: wrap(source, place) if place in places else source


@pytest.mark.parametrize("name", SOURCES)
def test_random_compositions(name, agg):
    rng, make, expected = random.Random(name), SOURCES[name], collections.Counter()

    def watch(source, place):
        return ps.watch(source, str(place), aggregator=agg)

    for _ in range(CASES):
        steps = rng.choices(list(STEPS), k=rng.randint(1, 4))
        places = {place for place in range(len(steps) + 1) if rng.random() < 0.6}
        plain = outcome(make, steps, only_at((), None))
        assert outcome(make, steps, only_at(places, watch)) == plain, (steps, places)
        outcome(make, steps, only_at(places, functools.partial(count_by_hand, expected)))
        counts = {int(tag): stage.elements for tag, stage in agg.snapshot().items()}
        assert collections.Counter(counts) == expected, (steps, places)


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - {"copyable", "flaky", "rewinding"}))
@pytest.mark.parametrize("wrap", [ps.watch, ps.prefetch])
def test_tee_gives_each_element_to_both_and_counts_it_once(wrap, name, agg, stats):
    plain = list(SOURCES[name]())
    first, second = it.tee(wrap(SOURCES[name](), "s", aggregator=agg))
    assert list(zip(first, second, strict=True)) == list(zip(plain, plain, strict=True))
    assert stats().elements == len(plain)


def test_a_watched_tee_unwraps(watch):
    original = SOURCES["tee"]()
    assert ps.unwrap(watch(original)) is original


@pytest.mark.parametrize("workers", [0, 1])
def test_a_teed_loader_as_run_patches_it(workers, agg, stats):
    data, adapter = pytest.importorskip("torch.utils.data"), Torch()
    adapter.install({"aggregator": agg})
    try:
        first, second = it.tee(data.DataLoader(range(3), num_workers=workers))
        assert [*map(int, first), *map(int, second)] == [0, 1, 2] * 2
    finally:
        adapter.uninstall()
    assert stats("loader").elements == 3
