"""What the trainers' tests share: data with planted faults, and a monitor that takes notes."""

import math
import threading
import time

import torch

import pipestats as ps

# On a busy machine, threads that wait for each other make a tiny step slower than a slow loader.
torch.set_num_threads(1)


class Samples(torch.utils.data.Dataset):
    def __init__(self, length=22, nan_at=None, seconds=0):
        self.length, self.nan_at, self.seconds = length, nan_at, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        value = math.nan if index == self.nan_at else index / self.length
        return self.sample(torch.full((4,), value), torch.ones(1))

    def sample(self, x, y):
        return x, y


def loader(batch_size=4, **faults):
    return torch.utils.data.DataLoader(Samples(**faults), batch_size)


class Notes(ps.BaseMonitor):
    def __init__(self):
        self.calls, self.losses = [], []

    def begin(self, max_steps=None):
        super().begin(max_steps)
        self.calls.append("begin")

    def epoch_begin(self, epoch):
        super().epoch_begin(epoch)
        self.calls.append(f"epoch {epoch}")

    def step_end(self, step, outputs):
        super().step_end(step, outputs)
        self.calls.append(f"{self.run.mode} {step}")
        if self.run.mode == "train":
            self.losses.append(float(outputs["loss"]))

    def end(self, session=None):
        super().end(session)
        self.calls.append("end")


def watchdog_runs():
    return any(thread.name == "pipestats watchdog" for thread in threading.enumerate())
