"""What this process is within its program."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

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


class Rank(NamedTuple):
    number: int
    local: int  # among the ranks on this host
    one_of_several: bool


def launched_rank() -> Rank | None:
    """The rank that torchrun, mpirun or srun gave this process.

    The only task of srun or mpirun is an ordinary program, and has no rank.
    """
    found = [names for names in _LAUNCHERS if _first_number(names[0]) is not None]
    if (number := _first_number(*(names[0] for names in found))) is None:
        return None
    # A script or `srun --mpi=pmi2` may copy a task's number and leave out its other variables.
    _, local, size = zip(*(one for one in found if _first_number(one[0]) == number), strict=True)
    several = (_first_number(*size) or 1) > 1
    if found[0] in _TORCH_LAUNCHERS:
        return Rank(number, _first_number(*local) or 0, several)
    return Rank(number, _first_number(*local) or 0, True) if several or number else None


def _first_number(*variables: str) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)
