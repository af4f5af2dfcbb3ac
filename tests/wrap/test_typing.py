import subprocess
import sys
from pathlib import Path

import pytest

import pipestats as ps

# Under --strict an ignore that isn't needed is an error, so each one asserts a complaint.
PROGRAM = """
from collections.abc import Generator, Iterable, Iterator
from typing_extensions import assert_type
import pipestats as ps

class Images:
    def __getitem__(self, index: int) -> bytes: return b""

    @ps.stage("decode", size=None)
    def decode(self, data: bytes, *, scale: int = 1) -> float: return 0.0

@ps.stage("lines")
def lines() -> Generator[str, None, int]:
    yield ""
    return 0

assert_type(ps.watch(Images(), "read", key=lambda x: x), Images)
assert_type(ps.unwrap(ps.watch([1], "read")), list[int])
assert_type(ps.latency_stats("read")(Images()), Images)
assert_type(Images().decode(b"", scale=2), float)
assert_type(ps.stage(lines, "again")(), Generator[str, None, int])
assert_type(ps.prefetch([1], "ahead"), Iterable[int])
assert_type(ps.prefetch(lines(), "ahead"), Iterator[str])
Images().decode("text")  # type: ignore[arg-type]
ps.watch([1], "read", on_nonfinite="yes")  # type: ignore[arg-type]
ps.watch([1], "read", sise=None)  # type: ignore[call-arg]
"""


def test_a_type_checker_sees_through_the_wrappers(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    # From the project's root, the run shares its settings and cache with `make lint`.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "program.py")],
        cwd=Path(ps.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
