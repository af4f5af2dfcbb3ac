import copy
import itertools

import numpy as np
import pytest

import pipestats as ps
from tests.monitors.test_protocol import Recorder, expected


class Diary(ps.BaseMonitor):
    def __init__(self, stop_at=None, raise_at=None):
        self.lines, self.stop_at, self.raise_at = [], stop_at, raise_at

    def step_end(self, step, outputs):
        super().step_end(step, outputs)
        self.lines.append(f"{self.run.mode} {step} {outputs or ''}".strip())
        if step == self.raise_at:
            raise ArithmeticError
        return step == self.stop_at

    def post_step(self, step, session):
        assert session is self.run
        self.posted = step

    def epoch_end(self, epoch):
        super().epoch_end(epoch)
        self.lines.append(f"epoch {epoch}")

    def end(self, session=None):
        super().end(session)
        self.lines.append("end")


def test_steps_count_across_epochs_for_each_mode(agg):
    diary = Diary()
    with ps.Run([diary], agg) as run:
        for _ in run.epochs(2):
            for x in run.steps("ab"):
                run.log(x=x)
            list(run.steps("c", mode="eval"))
    assert ", ".join(diary.lines) == (
        "train 1 {'x': 'a'}, train 2 {'x': 'b'}, eval 1, epoch 0, "
        "train 3 {'x': 'a'}, train 4 {'x': 'b'}, eval 2, epoch 1, end"
    )
    assert (run.global_step, run.stop_reason) == (4, None)
    assert run.snapshot().run.steps == {"train": 4, "eval": 2}


def test_a_stop_ends_both_loops_and_fetches_nothing_more(agg):
    stopper, other, data = Diary(stop_at=2), Diary(), iter(range(10))
    with ps.Run([stopper, other], agg) as run:
        seen = [x for _ in run.epochs(5) for x in run.steps(data)]
    assert (seen, next(data)) == ([0, 1], 2)
    assert other.lines == ["train 1", "train 2", "epoch 0", "end"]
    assert other.posted == 2
    assert run.stop_reason == "Diary: asked to stop at train step 2"


def test_max_steps_is_trainings_and_no_stop_reason(agg):
    recorder, data = Recorder(100), iter(range(10))
    with ps.Run([recorder], agg, max_steps=3) as run:
        for _ in run.epochs():
            assert list(run.steps(data)) == [0, 1, 2]
            assert len(list(run.steps(range(5), mode="eval"))) == 5
        with pytest.raises(ValueError, match="should_stop"), run.step():
            pass
    assert (next(data), run.stop_reason) == (3, None)
    assert recorder.calls == expected([1, 3, 1])


def test_break_loses_no_check(agg):
    diary = Diary()
    with ps.Run([diary], agg) as run:
        for _ in run.epochs(3):
            for _ in run.steps(range(5)):
                for _ in run.steps(range(5), mode="eval"):
                    break
                run.log(loss=1)
                break
            break
    assert diary.lines == ["eval 1", "train 1 {'loss': 1}", "epoch 0", "end"]


def test_a_monitors_error_after_break_is_not_lost(agg):
    with pytest.raises(ArithmeticError), ps.Run([Diary(raise_at=1)], agg) as run:
        for _ in run.steps(range(5)):
            break


def test_a_monitors_error_spares_the_others_and_masks_nothing(agg):
    first, second = Diary(raise_at=1), Diary()
    with pytest.raises(KeyError), ps.Run([first, second], agg) as run:
        for _ in run.steps(range(5)):
            raise KeyError
    assert first.lines == second.lines == ["train 1", "end"]


def test_a_nested_eval_keeps_trainings_cadence(agg):
    class Training(Recorder):
        def every_n_step_end(self, step, outputs):
            self.calls.append((self.run.mode, step))

    monitor = Training(4)
    with ps.Run([monitor], agg) as run:
        for _ in run.steps(range(10)):
            list(run.steps(range(3), mode="eval"))
    assert [step for hook, step in monitor.calls if hook == "train"] == [1, 5, 9]
    assert [step for hook, step in monitor.calls if hook == "eval"] == list(range(1, 31, 4))
    assert monitor.calls[-1] == ("post", 10)


def test_a_loop_that_someone_else_owns(agg):
    diary = Diary(stop_at=2)
    with ps.Run([diary], agg) as run:
        while not run.should_stop:
            with run.step():
                run.log(loss=0)
    assert diary.lines == ["train 1 {'loss': 0}", "train 2 {'loss': 0}", "end"]


def test_the_consumed_stage_is_found_through_enumerate(agg):
    list(ps.watch(range(1000), "earlier", aggregator=agg))
    with ps.Run([], agg) as run:
        list(run.steps(enumerate(ps.watch(range(3), "train", aggregator=agg))))
        list(run.steps(ps.watch(range(30), "val", aggregator=agg), mode="eval"))
    assert ps.report(agg).root == "train"


def test_only_some_monitors_run_beside_the_chief(agg, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    chief, everywhere = Diary(), Diary()
    everywhere.run_on_all_workers = True
    with ps.Run([chief, everywhere], agg) as run:
        list(run.steps([0]))
    assert (chief.lines, everywhere.lines) == ([], ["train 1", "end"])


def test_misuse_is_named(agg):
    run = ps.Run([], agg)
    with pytest.raises(RuntimeError, match="with Run"):
        run.steps([])
    with run, pytest.raises(ValueError, match="mode must be one of"):
        run.steps([], mode="val")


def test_the_root_stays_when_later_loops_take_the_hot_path(agg):
    read = ps.watch(itertools.count(), "read", aggregator=agg)
    batches = ps.watch(zip(read, read, read, strict=True), "train", aggregator=agg)
    with ps.Run([], agg) as run:
        for _ in run.epochs(300):
            list(run.steps(itertools.islice(batches, 7)))
            assert run._roots == {"train": "train"}


def test_a_numpy_true_from_epoch_end_stops(agg):
    class Plateau(ps.BaseMonitor):
        def epoch_end(self, epoch):
            super().epoch_end(epoch)
            return np.float32(epoch) > 0

    with ps.Run([Plateau()], agg) as run:
        assert list(run.epochs(5)) == [0, 1]


def test_a_loop_may_be_read_in_pieces(agg):
    with ps.Run([ps.TerminateOnNaN()], agg) as run:
        steps = run.steps(range(20))
        while batches := list(itertools.islice(steps, 4)):
            run.log(loss=float("nan") if batches[0] == 8 else 1.0)
    assert run.stop_reason.endswith("at train step 12")


def test_a_used_run_can_be_copied(agg):
    with ps.Run([ps.Watchdog(), ps.ThroughputMonitor(), ps.TerminateOnNaN()], agg) as run:
        for _ in run.steps(ps.watch(range(3), "train", aggregator=agg)):
            run.log(loss=1.0)
    assert copy.deepcopy(run).global_step == 3
