"""Running whole programs: those in the docs, and those that start a cluster."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

_OWN_NETWORK = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_LOCAL_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "KERAS_BACKEND": "torch",
    "OMP_NUM_THREADS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "SPARK_LOCAL_IP": "127.0.0.1",
}


def documented(page):
    """A page's Python blocks, by the heading above each."""
    blocks, text = {}, (ROOT / "docs" / page).read_text()
    for section in re.split(r"^##+ ", text, flags=re.M):
        for block in re.findall(r"^```python\n(.*?)^```", section, re.M | re.S):
            blocks[section.partition("\n")[0]] = block
    assert len(blocks) == text.count("```python"), "a heading has two blocks"
    return blocks


@functools.cache
def _isolation():
    for prefix in (_OWN_NETWORK, ["unshare", "-r", *_OWN_NETWORK[1:]]):
        with contextlib.suppress(OSError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return []


def run_python(arguments, folder, check=True, timeout=600):
    """On loopback only, and in a network namespace of its own where the system allows one."""
    # Ray's sockets need a short path. Files, unlike pipes, needn't be closed by stray children.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as err,
    ):
        paths = os.pathsep.join([str(folder), str(ROOT)])
        places = {"HOME": temporary, "TMPDIR": temporary, "PYTHONPATH": paths}
        process = subprocess.Popen(
            [*_isolation(), sys.executable, *map(str, arguments)],
            cwd=folder,
            env={**os.environ, **_LOCAL_ONLY, **places},
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun's ranks have sessions of their own, and it ends them
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            err.write("\nThe program hung.")
            check = True
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        err.seek(0)
        done = subprocess.CompletedProcess(arguments, process.wait(), out.read(), err.read())
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_source(source, folder, launcher=(), **options):
    (folder / "program.py").write_text(source)
    return run_python([*launcher, "program.py"], folder, **options)


def torchrun(ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
