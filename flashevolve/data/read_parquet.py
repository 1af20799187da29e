"""Read Parquet."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from flashevolve.data import limits
from flashevolve.data.table import Record, Table
from flashevolve.data.values import check_depth
from flashevolve.errors import ConfigError

BATCH_ROWS = 256


def read_parquet(source: str, content: bytes) -> Table:
    try:
        # By name, because pyarrow ships no types and may be absent where the code is checked.
        arrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ImportError:
        raise ConfigError(f"To read {source}, run: pip install 'flashevolve[parquet]'") from None
    try:
        file = parquet.ParquetFile(arrow.BufferReader(content))
        return Table(source, tuple(file.schema_arrow.names), _records(source, file))
    except ConfigError:
        raise
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise ConfigError(
            f"{source} is not a readable Parquet file ({error}). Export it again."
        ) from error


def _records(source: str, file: Any) -> list[Record]:
    metadata, names = file.metadata, file.schema_arrow.names
    limits.check_shape(source, metadata.num_rows, len(names))
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    limits.check_bytes(source, sum(group.total_byte_size for group in groups))
    return arrow_records(source, names, file.iter_batches(BATCH_ROWS, use_threads=False))


def arrow_records(source: str, names: Sequence[str], batches: Iterable[Any]) -> list[Record]:
    records: list[Record] = []
    size = 0
    for batch in batches:
        # The recorded size counts a repeated value once.
        size += batch.nbytes
        limits.check_bytes(source, size)
        for values in zip(*map(_values, batch.columns), strict=True):
            record = Record(f"row {len(records) + 1}", dict(zip(names, values, strict=True)))
            check_depth(f"{source}, {record.position}", record.cells)
            records.append(record)
    return records


def _values(column: Any) -> list[object]:
    if column.type == "float32":
        # Widened directly, 0.1 would become 0.10000000149011612.
        column = column.cast("string").cast("float64")
    return list(column.to_pylist())
