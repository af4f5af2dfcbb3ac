"""A wrong argument raises at the call, names itself, and lists no stage."""

import pytest

import pipestats as ps

WRAPPERS = {
    "watch": lambda tag, **options: ps.watch([1], tag, **options),
    "stage": lambda tag, **options: ps.stage(abs, tag, **options),
    "decorator": lambda tag, **options: ps.stage(tag=tag, **options),
    "prefetch": lambda tag, **options: ps.prefetch([1], tag, **options),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@pytest.fixture(autouse=True, params=["0", "1"], ids=["on", "disabled"])
def switch(request, monkeypatch):
    monkeypatch.setenv("PIPESTATS_DISABLE", request.param)


@each_wrapper
@pytest.mark.parametrize(
    ("tag", "error"),
    [("", ValueError), ("a\ud800", ValueError), (None, TypeError), (b"a", TypeError)],
    ids=["empty", "surrogate", "None", "bytes"],
)
def test_a_bad_tag(wrap, tag, error):
    with pytest.raises(error, match=r"^tag "):
        wrap(tag)


@each_wrapper
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": "json"}, ValueError, 'size must be one of "payload"'),
        ({"on_nonfinite": True}, ValueError, 'on_nonfinite must be one of "off"'),
        ({"rows": 32}, TypeError, "rows must be a callable"),
        ({"key": "path"}, TypeError, "key must be a callable"),
        ({"by": "source"}, TypeError, "by must be a callable"),
        ({"sise": None}, TypeError, "unknown option sise=; the options are aggregator"),
        ({"aggregator": []}, ValueError, "aggregator must be"),
        ({"aggregator": ps.InMemoryAggregator}, TypeError, "aggregator must be"),
    ],
)
def test_a_bad_option(wrap, options, error, message, agg):
    with pytest.raises(error, match=message):
        wrap("s", **{"aggregator": agg, **options})
    assert not agg.snapshot()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ps.watch(3, "s"), TypeError, "iterable must be .* not int"),
        (lambda: ps.watch(lambda: (yield), "s"), TypeError, r"call it first, or use stage\(\)"),
        (lambda: ps.watch(list, "s"), TypeError, "call it first"),
        (lambda: ps.stage([1], "s"), TypeError, "fn must be a callable, not list"),
        (lambda: ps.stage(None, "s"), TypeError, "fn must be a callable, not NoneType"),
        (lambda: ps.stage("s", abs), TypeError, "fn must be a callable, not str"),
        (lambda: ps.stage(abs), TypeError, "tag is missing"),
        (lambda: ps.prefetch(3, "s"), TypeError, "iterable must be"),
        (lambda: ps.prefetch([], "s", depth=0), ValueError, "depth must be .* at least 1"),
        (lambda: ps.prefetch([], "s", depth=1.5), TypeError, "depth must be"),
        (lambda: ps.latency_stats(""), ValueError, "tag must be"),
        (lambda: ps.bytes_produced_stats("s", 3), TypeError, "aggregator must be"),
    ],
)
def test_a_bad_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
