"""`reset` and `auto`, each in a program of its own, since they change the default aggregator."""

import pytest

import pipestats as ps

PRELUDE = """
import math, multiprocessing, time, urllib.request, warnings
import pipestats as ps

warnings.simplefilter("error", ps.PipestatsWarning)

@ps.stage("parse", on_nonfinite="count", fields=True)
def parse(x):
    return {"x": x}

def counts(aggregator=None):
    return {tag: stage.elements for tag, stage in ps.snapshot(aggregator).items()}
"""


@pytest.fixture
def program(script):
    def run(source):
        body = "".join(f"    {line[8:]}\n" for line in source.splitlines())
        return script(f'{PRELUDE}\nif __name__ == "__main__":\n{body}').stdout

    return run


def test_faults_that_were_fixed_are_gone_after_a_reset(program):
    program("""
        list(ps.watch(map(parse, [1.0] * 200 + [math.nan, "text"]), "old"))
        assert {one.kind for one in ps.report().problems} >= {"nonfinite", "schema"}
        ps.reset()
        assert counts() == {}
        list(ps.watch(map(parse, [500.0] * 300), "new"))
        report = ps.report()
        assert counts() == {"new": 300, "parse": 300}
        assert (report.problems, report.nonfinite_origin, report.stalls) == ((), None, ())
        assert report.snapshot["parse"].fields["x"].min == 500
    """)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_count_exactly_across_a_reset(program, method):
    program(f"""
        context = multiprocessing.get_context("{method}")
        with context.Pool(1) as ended:
            ended.map(parse, [math.nan] * 5)
        with context.Pool(1) as lasting:
            lasting.map(parse, range(7))
            ps.reset()
            assert counts() == {{}}
            lasting.map(parse, range(11))
            with context.Pool(1) as new:
                new.map(parse, range(13))
        assert (counts(), ps.snapshot()["parse"].nan) == ({{"parse": 24}}, 0)
        assert ps.report().problems == ()
    """)


def test_exported_counters_and_open_monitors_go_on(program):
    program("""
        monitors = [ps.NaNMonitor(every_n_steps=2), ps.DataMonitor(every_n_steps=2)]
        with ps.serve(0) as server, ps.Run(monitors) as run:
            for n in run.steps(ps.watch(range(30), "read")):
                with ps.span("step"):
                    parse(n)
                    if n % 10 == 9:
                        ps.reset()
            with ps.auto():
                parse(0)
            text = urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics").read().decode()
        assert 'pipestats_elements_total{tag="parse"} 31' in text
        assert 'pipestats_verdict{verdict="stalled"} 1' not in text
        assert "parse" not in counts()
    """)


def test_many_resets_keep_few_descriptors(program):
    program("""
        import os
        def reset(times):
            for n in range(times):
                parse(n), ps.reset()
            return len(os.listdir("/dev/fd"))
        assert reset(5) + 20 >= reset(100)
    """)


def test_a_block_has_a_fresh_default_aggregator(program):
    program("""
        outer = ps.default_aggregator()
        parse(math.nan)
        with ps.auto() as stats:
            assert ps.default_aggregator() is stats is not outer
            list(ps.watch(map(parse, range(3)), "inside"))
            with ps.auto() as inner:
                parse(1)
            assert counts() == {"parse": 3, "inside": 3}
        parse(2)
        assert ps.default_aggregator() is outer
        assert (counts(), counts(inner)) == ({"parse": 2}, {"parse": 1})
        assert ps.report(stats).nonfinite_origin is None
        list(ps.watch(range(2), "later", aggregator=stats))
        assert counts(stats) == {"later": 2, "parse": 3, "inside": 3}
    """)


def test_a_block_that_is_never_left_ends_quietly(script):
    done = script("""
        import io, pandas, pipestats as ps
        stats = (block := ps.auto()).__enter__()
        list(pandas.read_csv(io.StringIO("a" + "\\n1" * 100), chunksize=10))
        print(stats.snapshot()["read_csv"].rows)
    """)
    assert (done.stdout, done.stderr) == ("100\n", "")


@pytest.mark.usefixtures("quick_torch")
def test_a_block_measures_loaders_and_undoes_its_patches(program):
    pytest.importorskip("torch")
    program("""
        import torch
        from torch.utils.data import DataLoader, dataloader

        def attributes():
            owners = DataLoader, dataloader._BaseDataLoaderIter, dataloader._DatasetKind
            return [dict(vars(owner)) for owner in (*owners, torch.autograd)]

        loader, before = DataLoader(range(40), 4, num_workers=1), attributes()
        try:
            with ps.auto(check=True) as stats:
                for batch in loader:
                    if batch[0] == 20:
                        raise KeyError
        except KeyError:
            pass
        assert attributes() == before
        assert counts(stats)["loader"] == 6 and counts(stats)["loader/fetch"] >= 24
        assert ps.report(stats).last_batch == (20, 21, 22, 23)
        assert "KeyError" in ps.report(stats).problems[0].message
        ps.reset()
        list(loader)
        assert counts() == {}
    """)


def test_check_is_a_boolean():
    with pytest.raises(TypeError, match="check must be"), ps.auto("yes"):
        pass
