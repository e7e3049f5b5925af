"""The files that the viewer downloads."""

import gzip
from compression import zstd

import numpy as np
import pytest

from model_core.outputs.viewer_images import CT_DTYPE, SUV_DTYPE, KeySlicesHeader


def test_key_slices_are_the_volumes_voxels_around_first_lesion(service, phantom_job):
    header_line, _, body = service.fetch(phantom_job, "key_slices.raw").content.partition(b"\n")
    header = KeySlicesHeader.model_validate_json(header_line)
    assert header.grids.model_dump(mode="json") == service.fetch(phantom_job, "grid.json").json()
    point = service.fetch(phantom_job, "result").json()["lesions"][0]["suv_max_mm"]
    expected_body, z_ranges = b"", []
    for name, dtype, grid, (start, stop) in [
        ("ct.raw", CT_DTYPE, header.grids.ct, header.ct_range),
        ("suv.raw", SUV_DTYPE, header.grids.suv, header.suv_range),
    ]:
        voxels = np.frombuffer(service.fetch(phantom_job, name).content, dtype).reshape(grid.to_grid().shape)
        expected_body += voxels[start:stop].tobytes()
        z_ranges.append(sorted([grid.origins[start][2], grid.origins[stop - 1][2]]))
    assert body == expected_body + voxels.max(axis=1).tobytes()
    (ct_low, ct_high), (suv_low, suv_high) = z_ranges
    assert suv_low < ct_low < point[2] < ct_high < suv_high


@pytest.mark.parametrize(
    ("accept_encoding", "expected_encoding", "decompress"),
    [("gzip, zstd", "zstd", zstd.decompress), ("gzip, zstd;q=0", "gzip", gzip.decompress), ("identity", None, bytes)],
)
def test_voxels_are_compressed_as_accepted(service, phantom_job, accept_encoding, expected_encoding, decompress):
    headers = {"Accept-Encoding": accept_encoding}
    with service.http.stream("GET", phantom_job["links"]["suv.raw"], headers=headers) as response:
        body = b"".join(response.iter_raw())
    assert response.headers.get("Content-Encoding") == expected_encoding
    assert decompress(body) == service.fetch(phantom_job, "suv.raw").content
