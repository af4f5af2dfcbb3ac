"""BaseMonitor and EveryN against the recorded behaviour of TensorFlow 1.15's tf.contrib.learn."""

import pytest

import pipestats as ps


class Recorder(ps.EveryN):
    def __init__(self, *arguments, stop_at=None):
        super().__init__(*arguments)
        self.calls, self.stop_at = [], stop_at

    def every_n_step_begin(self, step):
        self.calls.append(("begin", step))
        return ["loss"]

    def every_n_step_end(self, step, outputs):
        self.calls.append(("end", step))
        return step == self.stop_at

    def every_n_post_step(self, step, session):
        self.calls.append(("post", step))


def drive(monitor, steps, max_steps=None):
    monitor.begin(max_steps)
    for step in steps:
        monitor.step_begin(step)
        stop = monitor.step_end(step, {})
        monitor.post_step(step, None)
        if stop:
            break
    monitor.end()


def expected(fired, last=None):
    calls = [(hook, step) for step in fired for hook in ("begin", "end", "post")]
    return calls + ([] if last is None else [("post", last)])


@pytest.mark.parametrize(
    ("arguments", "steps", "max_steps", "fired", "last"),
    [
        ((), range(1, 251), None, [1, 101, 201], 250),
        ((), range(251), 250, [0, 1, 101, 201, 250], None),
        ((8, 2), range(30), 29, [0, 1, 2, 10, 18, 26, 29], None),
        ((8, 2), range(30), None, [0, 1, 2, 10, 18, 26], 29),
        ((5, 0), range(18), None, [0, 5, 10, 15], 17),
        ((5, 0), range(1, 18), None, [5, 10, 15], 17),
        ((1, -1), range(6), None, [1, 2, 3, 4, 5], None),
        ((3, 7), range(1, 21), None, [1, 2, 3, 4, 5, 6, 7, 10, 13, 16, 19], 20),
        ((10, 3), range(1000, 1026), None, [1000, 1010, 1020], 1025),
        ((10, 1), range(4, 26), None, [10, 20], 25),
        ((10, 1), [1, 4, 9, 13, 14, 22, 23, 50, 59, 60, 61], None, [1, 13, 23, 50, 60], 61),
        ((10, 1), [1, 6, 12, 18], 20, [1, 12], 18),
        ((5, 1), range(1, 14), 100, [1, 6, 11], 13),
        ((5, 1), range(1, 12), None, [1, 6, 11], None),
        ((5, 1), [1, 1, 6, 6, 7, 10, 10], 10, [1, 1, 6, 10, 10], None),
        ((5, 1), [1, 6, 11, 3, 8, 16], None, [1, 6, 11, 16], None),
        ((), [], None, [], None),
    ],
)
def test_which_steps_fire(arguments, steps, max_steps, fired, last):
    monitor = Recorder(*arguments)
    for _ in range(2):  # a second run starts afresh
        monitor.calls.clear()
        drive(monitor, steps, max_steps)
        assert monitor.calls == expected(fired, last)


def test_a_stop_request_and_the_wanted_outputs_are_passed_on():
    monitor = Recorder(5, stop_at=11)
    drive(monitor, range(1, 31), 30)
    assert monitor.calls == expected([1, 6, 11])
    assert (monitor.step_begin(20), monitor.step_begin(21)) == (["loss"], [])


def call(monitor, text):
    name, *numbers = text.split()
    extra = {"step_end": [{}], "post_step": [None]}.get(name, [])
    getattr(monitor, name)(*map(int, numbers), *extra)


@pytest.mark.parametrize(
    "calls",
    [
        "begin, begin",
        "end",
        "begin, end, end",
        "begin, epoch_begin 0, epoch_begin 1",
        "begin, epoch_begin -1",
        "begin, epoch_end 0",
        "begin, epoch_begin 0, epoch_end 1",
        "begin, step_begin -1",
        "begin 5, step_begin 6",
        "begin, step_end 1",
        "begin, step_begin 1, step_end 2",
    ],
)
def test_the_last_call_is_out_of_order(calls):
    monitor = ps.EveryN()
    *fine, wrong = calls.split(", ")
    for text in fine:
        call(monitor, text)
    with pytest.raises(ValueError):
        call(monitor, wrong)


@pytest.mark.parametrize(
    ("calls", "seen"),
    [
        ("begin, step_begin 1, step_begin 1, step_end 1, post_step 1", "begin begin end post"),
        ("step_begin 1, step_end 1, post_step 1", "begin end post"),
        ("epoch_begin 3, epoch_end 3", ""),
        ("begin, step_begin 1, end", "begin"),
        ("begin, step_begin 1, step_end 1, post_step 1, post_step 1, end", "begin end post"),
        ("begin, epoch_begin 0, end, begin, epoch_begin 0", ""),
    ],
)
def test_these_calls_are_tolerated(calls, seen):
    monitor = Recorder()
    for text in calls.split(", "):
        call(monitor, text)
    assert [hook for hook, _ in monitor.calls] == seen.split()


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: ps.EveryN(0), "every_n_steps"),
        (lambda: ps.EveryN(2.5), "every_n_steps"),
        (lambda: ps.LogMonitor(-1), "every_n_steps"),
        (lambda: ps.NaNMonitor(action="abort"), "action"),
        (lambda: ps.NaNMonitor(tags=[]), "tags"),
        (lambda: ps.ThroughputMonitor(min_rows_per_second=-1), "min_rows_per_second"),
        (lambda: ps.ThroughputMonitor(max_slowdown=0.5), "max_slowdown"),
        (lambda: ps.TerminateOnNaN(mode="training"), "mode"),
        (lambda: ps.TerminateOnNaN(mode=["train", "!eval"]), "mode"),
        (lambda: ps.TerminateOnNaN(ds_id=""), "ds_id"),
        (lambda: ps.TerminateOnNaN(ds_id="!"), "ds_id"),
        (lambda: ps.Watchdog(after=0), "after"),
        (lambda: ps.Watchdog(on_stall="log"), "on_stall"),
        (lambda: ps.Run(ps.EveryN()), "monitors"),
        (lambda: ps.Run([ps.EveryN]), "monitors"),
        (lambda: ps.Run([], max_steps=-1), "max_steps"),
        (lambda: ps.report(root="no such stage"), "root"),
    ],
)
def test_a_wrong_argument_is_named_at_the_call(make, argument):
    with pytest.raises((TypeError, ValueError), match=f"^{argument} must"):
        make()
