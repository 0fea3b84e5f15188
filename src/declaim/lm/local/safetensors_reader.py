"""Read safetensors files in parts, with bounded memory. The safetensors package cannot read bfloat16 without torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from declaim.core.optional_dependencies import require_extra

with require_extra("local", "The embedded model"):
    import gguf
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class StoredTensor:
    """The location of one tensor in a safetensors file. `offset` is in bytes from the start of the file."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read_rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Return `tensor[start:stop]` as float32."""
        tensor_type = gguf.GGMLQuantizationType[self.dtype]
        row_bytes = math.prod(self.shape[1:]) * gguf.GGML_QUANT_SIZES[tensor_type][1]
        row_count = len(range(self.shape[0])[start:stop])
        data = np.fromfile(self.path, np.uint8, row_count * row_bytes, offset=self.offset + start * row_bytes)
        if len(data) < row_count * row_bytes:
            raise ValueError(f"{self.path.name} is truncated")
        return gguf.quants.dequantize(data, tensor_type).reshape(row_count, *self.shape[1:])


def list_tensors(path: Path) -> list[StoredTensor]:
    """Return the tensors of a safetensors file, without reading their values."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > path.stat().st_size:
            raise ValueError(f"{path.name} is not a safetensors file")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    return [
        StoredTensor(path, key, entry["dtype"], tuple(entry["shape"]), 8 + header_size + entry["data_offsets"][0])
        for key, entry in header.items()
    ]
