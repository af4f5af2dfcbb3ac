"""pandas: its chunked readers, and the methods that write a frame."""

from __future__ import annotations

from typing import Any

from pipestats.adapters.table_adapter import TableAdapter

_READERS = {
    "TextFileReader": ("pandas.io.parsers.readers", "get_chunk", "read_csv"),
    "JsonReader": ("pandas.io.json._json", "__next__", "read_json"),
    "StataReader": ("pandas.io.stata", "__next__", "read_stata"),
    "SAS7BDATReader": ("pandas.io.sas.sas7bdat", "__next__", "read_sas"),
    "XportReader": ("pandas.io.sas.sas_xport", "__next__", "read_sas"),
}
_FORMATS = "csv", "excel", "feather", "hdf", "json", "orc", "parquet", "pickle", "sql", "stata"


class Pandas(TableAdapter):
    library, finds_user = "pandas", True
    readers = tuple((module, f"{cls}.{method}") for cls, (module, method, _) in _READERS.items())
    readers += (
        ("pandas.io.parsers.readers", "TextFileReader.__next__"),
        ("pandas.io.stata", "StataReader.get_chunk"),
        ("pandas.io.sas.sas_xport", "XportReader.get_chunk"),
    )
    generators = tuple(("pandas", f"read_sql{kind}") for kind in ("", "_query", "_table"))
    saves = tuple(("pandas", f"DataFrame.to_{form}") for form in _FORMATS)

    def reader_name(self, reader: Any) -> str:
        return next(_READERS[c.__name__][2] for c in type(reader).__mro__ if c.__name__ in _READERS)

    def file_of(self, source: Any) -> object:
        return getattr(getattr(getattr(source, "handles", None), "handle", None), "name", None)

    def reads_callers_frame(self, method: Any) -> bool | None:
        """`query("a > @limit")` looks for `limit` there."""
        return str(method.__module__).startswith("pandas.") or None
