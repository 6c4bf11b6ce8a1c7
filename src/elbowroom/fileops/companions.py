"""Files that cannot be spilled, because their owner resolves the symlink and looks for others beside the result."""

import os
import stat

JOURNAL_SUFFIXES = ("-journal", "-wal", ".wal")

_HEADER_BYTES = 16
_SQLITE_SUFFIXES = ("-journal", "-wal", "-shm")
_DATABASE_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3", ".duckdb")


def why_tied(path: str) -> str | None:
    """Why the file has to stay in its folder. It opens the file, so it comes before any lease. Raises OSError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        header = file.read(_HEADER_BYTES)
    is_database = header == b"SQLite format 3\0" or header.startswith(b"DUCK", 8)
    will_be_database = len(header) < _HEADER_BYTES and path.endswith(_DATABASE_SUFFIXES)
    if is_database or will_be_database:
        return "it is a database, whose journal has to lie beside it"
    if path.endswith((*JOURNAL_SUFFIXES, "-shm")) and os.path.lexists(database_of(path)):
        return "a database and its journal have to stay together"
    if header.startswith((b"\x7fELF", b"#!")) and os.stat(path).st_mode & stat.S_IXUSR:
        return "it is a program or a library, which may look for its other parts beside it"
    if path.endswith((".onnx_data", ".onnx.data")):
        return "it is an ONNX model's data, which has to lie beside the model"
    return None


def is_source(path: str) -> bool:
    """Whether it is code, which often looks beside its real path too. Only a write that has no other way moves it."""
    return path.endswith((".py", ".sh", ".js", ".jar"))


def database_of(journal: str) -> str:
    return journal.removesuffix("-journal") if journal.endswith("-journal") else journal[: -len("-wal")]


def database_partners(path: str) -> list[str]:
    """The database of which `path` would be a journal, or else the journals that it would have as a database."""
    if path.endswith(_SQLITE_SUFFIXES):
        return [database_of(path)]
    return [path + suffix for suffix in _SQLITE_SUFFIXES]
