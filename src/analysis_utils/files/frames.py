"""Tables that are no text: Parquet files, workbooks and DataFrames."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from analysis_utils.errors import InputError
from analysis_utils.files import limits, workbooks
from analysis_utils.files.sources import Source, check_size
from analysis_utils.files.tables import check_names


def opened(source: Source) -> list[Source]:
    """A Parquet file as a frame, each sheet of a workbook as CSV, and any other file as it is."""
    if source.head.startswith(b"PK\x03\x04"):  # `archives` has unpacked any other zip file
        return workbooks.sheets(source)
    if source.head.startswith(b"\xd0\xcf\x11\xe0"):
        raise source.error("is an old or encrypted Office file. Save it as .xlsx or CSV.")
    if not source.head.startswith(b"PAR1"):
        return [source]
    with parquet(source) as file:
        flat = [field.name for field in file.schema_arrow if not pa.types.is_nested(field.type)]
        # As dictionaries, a long text that is repeated takes its room only once.
        table = pq.ParquetFile(pa.BufferReader(source.data), read_dictionary=flat).read(flat)
        frame = table.replace_schema_metadata().to_pandas()
    return [from_frame(frame, source.path)]


@contextmanager
def parquet(source: Source) -> Iterator[pq.ParquetFile]:
    try:
        file = pq.ParquetFile(pa.BufferReader(source.data))
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        check_size(source, sum(group.num_rows for group in groups), file.metadata.num_columns)
        if sum(group.total_byte_size for group in groups) > limits.FILE_BYTES:
            limit = limits.size(limits.FILE_BYTES)
            raise source.error(f"unpacks to more than {limit}, which is the limit.")
        yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, OverflowError):
        raise source.error("is a damaged or truncated Parquet file.") from None


def from_frame(frame: pd.DataFrame, path: Path) -> Source:
    """The frame with texts for names and rows counted from 1. A named index becomes columns."""
    source = Source(path, b"")
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame.columns]
    names = [name.strip() or f"column {i}" for i, name in enumerate(names, start=1)]
    check_names(source, names)
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    for name in frame.select_dtypes("timedelta"):
        frame[name] = (frame[name] / pd.Timedelta(1, "s")).map("{} s".format)
    return Source(path, b"", frame)
