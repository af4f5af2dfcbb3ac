"""Arrow: its readers of batches, and its writers."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pipestats.adapters.table_adapter import TableAdapter

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_OPENED_BY = {
    "CSVStreamingReader": "open_csv",
    "JSONStreamingReader": "open_json",
    "RecordBatchStreamReader": "open_stream",
}


class Arrow(TableAdapter):
    library = "pyarrow"
    openers = (("pyarrow.parquet", "ParquetFile.__init__"),)
    # A loop over any RecordBatchReader calls this method. Native code reads past it.
    readers = (("pyarrow", "RecordBatchReader.read_next_batch"),)
    generators = (
        ("pyarrow.parquet", "ParquetFile.iter_batches"),
        *(("pyarrow.dataset", f"{cls}.to_batches") for cls in ("Dataset", "Fragment", "Scanner")),
    )
    writers = tuple(
        (module, f"{cls}.{method}")
        for module, cls in (
            ("pyarrow", "RecordBatchStreamWriter"),  # The file and CSV writers share its methods.
            ("pyarrow.parquet", "ParquetWriter"),
        )
        for method in ("write", "write_batch", "write_table")
    )
    writers += (("pyarrow.orc", "ORCWriter.write"),)
    saves = (
        ("pyarrow.csv", "write_csv"),
        ("pyarrow.dataset", "write_dataset"),
        ("pyarrow.feather", "write_feather"),
        ("pyarrow.parquet", "write_table"),
        ("pyarrow.parquet", "write_to_dataset"),
    )

    def reader_name(self, reader: Any) -> str:
        return _OPENED_BY.get(type(reader).__name__, "RecordBatchReader")

    def file_of(self, source: Any) -> object:
        fragment = getattr(sys.modules.get("pyarrow.dataset"), "FileFragment", ())
        return source.path if isinstance(source, fragment) and not source.buffer else None

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE:
            before = vars(owner).get(name)
            _set_method(owner, name, value)
            self._undo.callback(_set_method, owner, name, before)
        else:
            super().replace(owner, name, value)

    def native_reader(self, source: Any, watched: Callable[[], Iterator[Any]]) -> Any:
        reader: Any = getattr(sys.modules.get("pyarrow"), "RecordBatchReader", ())
        is_reader = issubclass(type(source), reader)
        return reader.from_batches(source.schema, watched()) if is_reader else None


def _set_method(cls: type, name: str, method: Any) -> None:
    """Do for a Cython class what `setattr` does for others. None removes the method.

    A subclass or a proxy would have another type, which DuckDB and Arrow itself may refuse.
    """
    import ctypes

    modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
    (members,) = gc.get_referents(vars(cls))
    before = members.get(name)  # Python's caches borrow it, so it must live until they are reset.
    if method is None:
        del members[name]
    else:
        members[name] = method
    modified(cls)
    del before
