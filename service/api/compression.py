"""Compress a streamed response body."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from typing import Protocol


class Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


# By Content-Encoding, in order of preference. Browsers accept zstd, which is several times faster, only over HTTPS or
# from localhost.
COMPRESSORS: dict[str, Callable[[], Compressor]] = {
    "zstd": lambda: zstd.ZstdCompressor(level=1),
    "gzip": lambda: zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS),
}


def compress_blocks(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    compressor = COMPRESSORS[encoding]()
    yield from map(compressor.compress, blocks)
    yield compressor.flush()
