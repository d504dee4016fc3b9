"""How much input is too much. Each limit lies far above real use (docs/reference.md)."""

FILE_BYTES = 2**30
"""One file, after decompression."""
ARCHIVE_BYTES = 4 * 2**30
ARCHIVE_MEMBERS = 100_000
COMPRESSION = 200
"""The ratio that no real log reaches; it applies from `COMPRESSION_FROM` unpacked bytes on."""
COMPRESSION_FROM = 2**27
LINE_BYTES = 2**24
"""JSON is exempt: a whole dump or profile is often one line."""
DUMP_MEMORY = 3 * 2**29
"""What reading a dump may take, beyond 30 times its size. Arrow reserves 1 GiB at a time."""
WORKBOOK_MEMORY = 4 * 2**30
"""A small file can put one long text into a million cells."""
SECONDS = 1e9
"""Thirty years: a longer wait or request is a clock reading or a sentinel."""
NESTING = 100
COLUMNS = 1000
CELLS = 100_000_000
SETUPS = 100
"""Combinations of data type, layout and device in one GEMM run."""


def size(count: int) -> str:
    return f"{count / 2**30:g} GiB" if count >= 2**30 else f"{count / 2**20:g} MiB"
