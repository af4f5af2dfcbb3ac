"""Each of the four seams takes a toy from outside the package, in a program of its own."""

import textwrap

START = """
    import json, multiprocessing, os, pickle, sys
    from dataclasses import dataclass
    import pipestats as ps

    def in_worker(function):
        worker = multiprocessing.get_context("fork").Process(target=function)
        worker.start(), worker.join()
        assert worker.exitcode == 0
"""

READER = """
    import pathlib, pipestats as ps
    path = pathlib.Path("saved.json")
    snapshot = ps.Snapshot.from_json(path.read_text())
    path.write_text((snapshot + snapshot).to_json())
"""


def program(*parts):
    return "".join(map(textwrap.dedent, (START, *parts)))


def test_a_counter(script):
    declaration = """
        from pipestats.stats.counters import Counter, declare
        declare(Counter("retries", "stage", "Reads that were tried again.", "retries_total"))
    """
    use = """
        from pipestats.aggregators.memory import lane_of
        from prometheus_client import CollectorRegistry

        registry = CollectorRegistry()
        agg = ps.PrometheusAggregator(registry)

        def work():
            list(ps.watch([float("nan")] * 3, "read", aggregator=agg, on_nonfinite="count"))
            lane_of(agg, "read").count("retries", 2)

        lane_of(agg, "read").count("retries", 1)  # The two files get their words in other orders.
        early = agg.snapshot()
        in_worker(work), in_worker(work)
        read = agg.snapshot()["read"]
        assert (read.retries, read.nan, (agg.snapshot() - early)["read"].retries) == (5, 6, 4)
        assert registry.get_sample_value("pipestats_retries_total", {"tag": "read"}) == 5
        open("saved.json", "w").write(agg.snapshot().to_json())
    """
    script(program(declaration, use))
    script(READER)  # A program that doesn't know the counter carries it along.
    check = 'assert ps.Snapshot.from_json(open("saved.json").read())["read"].retries == 10'
    script(program(declaration, check))


def test_a_section(script):
    declaration = """
        from pipestats.stats.sections import Section

        @dataclass(frozen=True)
        class Longest(Section, name="longest"):
            length: int = 0
            lines: int = 0

            @classmethod
            def merged(cls, parts):
                return cls(max([p.length for p in parts], default=0), sum(p.lines for p in parts))

            def since(self, earlier):
                return Longest(self.length, self.lines - earlier.lines)
    """
    use = """
        from pipestats.aggregators.memory import lane_of

        def note(length):
            lane_of(ps.default_aggregator(), "read").handle.add(Longest(length, 1))

        note(3)
        early = ps.snapshot()
        in_worker(lambda: note(9)), in_worker(lambda: note(4))  # The second takes over a file.
        assert ps.snapshot()["read"].section(Longest) == Longest(9, 3)
        assert (ps.snapshot() - early)["read"].section(Longest) == Longest(9, 2)
        open("saved.json", "w").write(ps.snapshot().to_json())
    """
    script(program(declaration, use))
    script(READER)
    check = """
        read = ps.Snapshot.from_json(open("saved.json").read())["read"]
        assert read.section(Longest) == Longest(9, 6)
    """
    script(program(declaration, check))


def test_an_adapter(script, tmp_path):
    (tmp_path / "toy.py").write_text("def read(n):\n    return iter([[0] * 4] * n)\n")
    source = """
        from pipestats import hooks
        from pipestats.adapters import Adapter

        class Toy(Adapter):
            modules = ("toy",)

            def patch(self, module):
                read = module.read
                self.replace(module, "read", lambda n: ps.watch(read(n), "toy", **self.options))

            def is_loader(self, value):
                return type(value) is type(iter([])) or None

            def row_counter(self, loader, iterator):
                return lambda batch, position: len(batch)

        finders, adapter = list(sys.meta_path), Toy()
        hooks.adapters.append(adapter)
        adapter.install({"size": None})
        assert "toy" not in sys.modules
        import toy
        list(toy.read(3))
        adapter.uninstall()
        list(toy.read(5))
        stage = ps.snapshot()["toy"]
        assert (stage.elements, stage.rows, stage.size_bytes.count) == (3, 12, 0)
        assert sys.meta_path == finders and toy.read.__name__ == "read"
    """
    script(program(source))


def test_a_remote_source(script, tmp_path):
    (tmp_path / "engine.py").write_text(
        textwrap.dedent("""
        import os
        from pipestats.aggregators.remote import HostReader, Relay, RemoteSource

        class ToyRelay(Relay):
            def __call__(self):
                return self.open(os.environ["DISK"]) if "DISK" in os.environ else None

        class Toy(RemoteSource):
            relay = ToyRelay()
            read = HostReader("disk", "far").read
        """)
    )
    source = """
        import subprocess
        from pipestats.aggregators.remote import collecting_stores
        from engine import Toy

        for store in collecting_stores(None):
            Toy().attach(store)
        data = ps.watch([1.0, float("nan")], "read", on_nonfinite="count")
        task = "import pickle, sys; list(pickle.load(sys.stdin.buffer))"
        env = {**os.environ, "DISK": "disk"}
        subprocess.run([sys.executable, "-c", task], input=pickle.dumps(data), env=env, check=True)
        list(data)
        read = ps.snapshot()["read"]
        assert (read.elements, [f.worker for f in read.findings]) == (4, ["far", "main"])
    """
    assert not script(program(source)).stderr
