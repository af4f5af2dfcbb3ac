"""What this process is within its program."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pipestats import hooks

_IMPORTED_IN = os.getpid()

# Each launcher's variables for the rank, the rank on this host and the number of ranks. The first
# launcher that is found counts, because torchrun and mpirun inherit the variables of srun.
_TORCH_LAUNCHERS = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "LOCAL_RANK", "WORLD_SIZE"),  # Lightning's own launcher sets no RANK.
)
_LAUNCHERS = (
    *_TORCH_LAUNCHERS,
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),  # MPICH and Intel MPI
    # SLURM_NTASKS won't do: a batch script is one process, however many tasks it has asked for.
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
)


def after_fork(function: Callable[[], object]) -> None:
    """Call the function in each forked child. It serves as a decorator."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def is_bootstrapping() -> bool:
    """Whether this is a spawned worker that is still importing and unpickling."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def become_main() -> None:
    """This forked child is the program's main process."""
    global _IMPORTED_IN
    _IMPORTED_IN = os.getpid()


def is_main_process() -> bool:
    process = sys.modules.get("multiprocessing.process")
    forked = os.getpid() != _IMPORTED_IN
    return not (forked or is_bootstrapping() or (process and process.parent_process()))


def loader_worker() -> int | None:
    """This process's number among a loader's workers."""
    return hooks.ask("worker_number")  # type: ignore[no-any-return]


def process_name() -> str:
    if (number := loader_worker()) is not None:
        return f"worker {number}"
    if is_main_process():
        return "main"
    process = sys.modules.get("multiprocessing.process")
    name: str = process.current_process().name if process else "MainProcess"
    return f"process {os.getpid()}" if name == "MainProcess" else name


def usable_cores(root: str = "") -> float:
    """The cores of this process's affinity, or the quota of one of its cgroups if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [float(len(affinity(0)) if affinity else os.cpu_count() or 1)]
    with contextlib.suppress(OSError, ValueError):
        for folder, files in _cpu_cgroups(root):
            # Without a quota, version 1 says -1 and version 2 says "max".
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join(read_text(f"{folder}/{name}") for name in files).split()
                limits += [int(quota) / int(period)] if min(int(quota), int(period)) > 0 else []
    return min(limits)


def _cpu_cgroups(root: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each folder from the process's cgroup up to the mount, which in a container is its own."""
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        names = path.rstrip("/").split("/")
        for depth in range(len(names)):
            yield f"{root}/sys/fs/cgroup/{controllers}{'/'.join(names[: depth + 1])}", files


def read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


class Rank(NamedTuple):
    number: int
    local: int  # among the ranks on this host
    one_of_several: bool


def launched_rank() -> Rank | None:
    """The rank that torchrun, mpirun or srun gave this process.

    The only task of srun or mpirun is an ordinary program, and has no rank.
    """
    found = [names for names in _LAUNCHERS if os.environ.get(names[0], "").isdecimal()]
    if not found or (number := _first_number(found[0][0])) is None:
        return None
    # A script or `srun --mpi=pmi2` may copy a task's number and leave out its other variables.
    _, local, size = zip(*(one for one in found if _first_number(one[0]) == number), strict=True)
    several = (_first_number(*size) or 1) > 1
    if found[0] in _TORCH_LAUNCHERS:
        return Rank(number, _first_number(*local) or 0, several)
    return Rank(number, _first_number(*local) or 0, True) if several or number else None


def process_group() -> Any:
    """torch.distributed, once the program has initialized it."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and getattr(dist, "is_initialized", bool)() else None


def rank() -> int | None:
    """This process's rank, if there are several. A worker has that of the process it works for."""
    if dist := process_group():
        return int(dist.get_rank()) if dist.get_world_size() > 1 else None
    launched = launched_rank()
    return launched.number if launched and launched.one_of_several else None


def _first_number(*variables: str) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)
