"""A package's files: its manifest, its weights, and the types and values in its model."""

import json
import struct
from functools import cache
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil.frontend.milproto import load as milproto
from coremltools.converters.mil.mil import types

# An element type, and extents with None for a flexible one.
Type = tuple[str, list[int | None]]

# The first specification version of each opset.
OPSETS = {f"CoreML{n}": n + 1 for n in range(5, 10)}
# The field that holds an inline value. Every other type goes in "bytes".
FIELDS = {"fp32": "floats", "bool": "bools", "string": "strings", "int64": "longInts"}
FIELDS |= dict.fromkeys(("int32", "int16", "uint16"), "ints")
RECORD_BYTES = 64


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def plain(mil: Any) -> Type:
    """One of coremltools' types, as a Type."""
    mil = mil.wrapped_type() if types.is_state(mil) else mil
    dtype, dims = (mil.get_primitive(), mil.get_shape()) if types.is_tensor(mil) else (mil, ())
    extents = [int(d) if isinstance(d, int | np.integer) else None for d in dims]
    return types.builtin_to_string(dtype), extents


def declared(typed: Any) -> Type:
    """The type that the model writes beside an input, a result or a value."""
    return plain(milproto.proto_to_types(typed.type))


def is_state(typed: Any) -> bool:
    return bool(typed.type.HasField("stateType"))


def block_of(function: Any) -> Any:
    return function.block_specializations[function.opset]


def open_package(package: Path) -> tuple[Any, Path]:
    """The model, and the folder that its weight files are relative to."""
    manifest = json.loads((package / "Manifest.json").read_text())
    require(manifest["fileFormatVersion"] == "1.0.0", "manifest: fileFormatVersion is not 1.0.0")
    items = manifest["itemInfoEntries"]
    for key, item in items.items():
        complete = {"path", "name", "author", "description"} <= set(item)
        require(complete, f"manifest: {key} lacks a field")
        require((package / "Data" / item["path"]).exists(), f"manifest: no Data/{item['path']}")
    require(manifest["rootModelIdentifier"] in items, "manifest: rootModelIdentifier names no item")
    path = package / "Data" / items[manifest["rootModelIdentifier"]]["path"]
    model = ct.proto.Model_pb2.Model.FromString(path.read_bytes())
    program, version = model.mlProgram, model.specificationVersion
    require(program.version == 1 and program.functions, "not a version 1 ML Program")
    require(version in OPSETS.values(), f"unknown specification version {version}")
    blob_records.cache_clear()
    return model, path.parent


@cache
def blob_records(path: Path) -> set[int]:
    """Walks a weight file from its header, and gives the offsets of its records."""
    offsets, offset, length = set(), RECORD_BYTES, path.stat().st_size
    with path.open("rb") as file:
        require(length >= RECORD_BYTES, f"blob file {path.name} has no header")
        count, version = struct.unpack("<II", file.read(8))
        require(version == 2, f"blob file {path.name}: storage version is {version}, not 2")
        for index in range(count):
            where = f"blob file {path.name}: record {index + 1} of {count}, at {offset},"
            require(offset + RECORD_BYTES <= length, f"{where} is past the end")
            file.seek(offset)
            mark, _, size, start = struct.unpack("<IIQQ", file.read(24))
            require(mark == 0xDEADBEEF, f"{where} lacks its sentinel")
            fits = start == offset + RECORD_BYTES and start + size <= length
            require(fits, f"{where} puts {size} bytes at {start} in a file of {length}")
            offsets.add(offset)
            offset = -(-(start + size) // RECORD_BYTES) * RECORD_BYTES
    return offsets


def read_value(value: Any, root: Path) -> Any:
    """An inline value, or one in a weight file."""
    where, weights = "immediate value", root
    if value.HasField("blobFileValue"):
        name, offset = value.blobFileValue.fileName, value.blobFileValue.offset
        where, path = f"blob {name} at {offset}", root / name.removeprefix("@model_path/")
        is_inside = name.startswith("@model_path/") and ".." not in name
        require(is_inside and path.is_file(), f"{where}: no such file")
        require(offset in blob_records(path), f"{where}: no record starts there")
        weights = path.parent
    else:
        dtype = declared(value)[0]
        field, wanted = value.immediateValue.tensor.WhichOneof("value"), FIELDS.get(dtype, "bytes")
        require(field == wanted, f"{dtype} immediate is stored in '{field}', belongs in '{wanted}'")
    try:
        data = milproto._load_value(milproto.TranscriptionContext(str(weights)), value)
    except Exception as error:
        raise ValueError(f"{where} is not a {declared(value)}: {error}") from error
    # NumPy refuses its own bool for `keepdims`.
    return bool(data) if isinstance(data, np.bool_) else data
