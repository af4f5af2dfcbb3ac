"""Every launcher's ranks stay apart, in each place that asks for a rank."""

import pytest

import pipestats as ps
from pipestats.cli.run import _own
from pipestats.monitors import ranks
from tests.prometheus.helpers import Series, free_ports


def srun(rank, local, size):
    task = {"SLURM_PROCID": rank, "SLURM_LOCALID": local}
    return {**task, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": size}


def open_mpi(rank, local, size):
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE"))
    return dict(zip(names, (rank, local, size), strict=True))


TORCHRUN = {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8}
MPICH = {"PMI_RANK": 5, "MPI_LOCALRANKID": 1, "PMI_SIZE": 8}
SBATCH = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8}

# The variables, the rank, the local rank, and the file of `pipestats run --save run.json`.
LAUNCHES = {
    "python": ({}, None, 0, "run.json"),
    "torchrun": (TORCHRUN, 5, 1, "run.5.json"),
    "torchrun of one": ({"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}, 0, 0, "run.json"),
    "torchrun under srun": ({**srun(1, 0, 2), **TORCHRUN}, 5, 1, "run.5.json"),
    "a local rank alone": ({"LOCAL_RANK": 1}, 1, 1, "run.json"),
    "no number": ({"RANK": "", "LOCAL_RANK": -1}, None, 0, "run.json"),
    "srun": (srun(5, 1, 8), 5, 1, "run.5.json"),
    "srun's first task": (srun(0, 0, 8), 0, 0, "run.0.json"),
    "srun's only task": (srun(0, 0, 1), None, 0, "run.json"),
    "a later task without its step": ({"SLURM_PROCID": 5, "SLURM_LOCALID": 1}, 5, 1, "run.5.json"),
    "srun with PMI": ({**srun(5, 1, 8), "PMI_RANK": 5, "PMI_SIZE": 8}, 5, 1, "run.5.json"),
    "srun with a copied rank": ({**srun(5, 1, 8), "RANK": 5}, 5, 1, "run.5.json"),
    "sbatch": (SBATCH, None, 0, "run.json"),
    "Open MPI under sbatch": ({**SBATCH, **open_mpi(5, 1, 8)}, 5, 1, "run.5.json"),
    "Open MPI of one": ({**SBATCH, **open_mpi(0, 0, 1)}, None, 0, "run.json"),
    "MPICH under srun": ({**srun(1, 0, 2), **MPICH}, 5, 1, "run.5.json"),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_rank_has_its_own_port_group_and_files(launch, agg, monkeypatch, tmp_path):
    variables, rank, local, saved = LAUNCHES[launch]
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert (ranks.rank(), _own("run.json")) == (rank or 0, saved)

    (port,) = free_ports(1)
    with ps.serve(port - local, aggregator=agg) as server:
        assert server.port == port

    def group(**labels):
        urls = []

        def handler(url, **_):
            return lambda: urls.append(url)

        ps.push(f"127.0.0.1:{port}", "job", aggregator=agg, labels=labels, handler=handler).close()
        return urls[-1]

    label = {} if rank is None else {"rank": str(rank)}
    assert group() == group(**label) and ("/rank@" in group()) == bool(label)

    ps.write_textfile(tmp_path / "job.prom", aggregator=agg).close()
    path = tmp_path / ("job.prom" if rank is None else f"job.{rank}.prom")
    assert Series(path.read_text())("running", **label) == 0
