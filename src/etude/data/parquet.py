"""Reads Parquet rows as plain JSON values, but for their images."""

import datetime
import decimal
import json
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etude.data.image_files import ImageFile, Spool
from etude.data.images import image_type
from etude.data.json_values import UnusableValue, decode, plain_number, plain_object
from etude.errors import DataError
from etude.records import Task

Converter = Callable[[Any], Any]

_BATCH_ROWS = 4096
_BATCH_BYTES = 16 * 2**20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(path: Path) -> Iterator[tuple[int, Task]]:
    """Each task, with its row number."""
    number = 0
    try:
        with path.open("rb") as source, pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            columns = [column for column in file.schema_arrow if not _PANDAS_INDEX.fullmatch(column.name)]
            to_task = _object_converter(columns, Spool())
            for batch in file.iter_batches(_batch_rows(file.metadata), use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield number, to_task(row)
    except UnusableValue as error:
        raise DataError(f"{path}, row {number or 1}: {error}.") from None
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"{path}: not readable as Parquet ({cause}). Download or write it again.") from None


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """Fewer if they are large, as with images."""
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return int(min(_BATCH_ROWS, 1 + _BATCH_BYTES * metadata.num_rows // (size + 1)))


def _object_converter(fields: list[pa.Field], spool: Spool) -> Converter:
    converters = plain_object([(field.name, _converter(field.type, spool)) for field in fields])

    def convert(row: dict[str, Any]) -> dict[str, Any]:
        result = {}
        for name, convert_field in converters.items():
            # Parquet gives every row every field, and fills those that a row lacks with null.
            if (value := row[name]) is not None:
                try:
                    result[name] = convert_field(value)
                except UnusableValue as error:
                    raise UnusableValue(f"in {name!r}, {error}") from None
        return result

    return convert


def _converter(kind: pa.DataType, spool: Spool) -> Converter:
    if pa.types.is_struct(kind):
        convert = _object_converter(list(kind), spool)
        is_file = {field.name for field in kind} in ({"bytes", "path"}, {"bytes"})
        return (lambda value: _image_alone(convert(value))) if is_file else convert
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return lambda data: _text_or_image(data, spool)
    if pa.types.is_map(kind):
        convert = _or_null(_converter(kind.item_type, spool))
        return lambda pairs: plain_object([(str(_scalar(key)), convert(value)) for key, value in pairs])
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type, spool)
    if isinstance(kind, pa.BaseExtensionType):
        return _embedded_json if kind.extension_name == "arrow.json" else _converter(kind.storage_type, spool)
    if hasattr(kind, "value_type"):  # every kind of list
        convert = _or_null(_converter(kind.value_type, spool))
        return lambda items: [convert(item) for item in items]
    return _scalar


def _text_or_image(data: bytes, spool: Spool) -> Any:
    try:
        return _scalar(data)
    except UnusableValue:
        if not image_type(data):
            raise
        return spool.keep(data)


def _image_alone(file: dict[str, Any]) -> Any:
    """Hugging Face keeps an image's bytes beside the name that its file once had."""
    return file["bytes"] if isinstance(file.get("bytes"), ImageFile) else file


def _or_null(convert: Converter) -> Converter:
    return lambda value: None if value is None else convert(value)


def _embedded_json(text: str) -> Any:
    try:
        value, end = decode(text := text.strip())
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        return value
    except json.JSONDecodeError as error:
        raise UnusableValue(f"the text is not valid JSON ({error}). Repair it") from None


def _scalar(value: Any) -> Any:
    match value:
        case str() | int():
            return value
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case decimal.Decimal():
            return format(value, "f")
        case uuid.UUID():
            return str(value)
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise UnusableValue(
                    "the bytes are not UTF-8 text, nor a PNG, JPEG, WebP or GIF image. "
                    "Drop the column, or use Base64"
                ) from None
        case _ if hasattr(value, "__float__"):
            return plain_number(value)
    raise UnusableValue(f"JSON has no {type(value).__name__}. Store it as text")
