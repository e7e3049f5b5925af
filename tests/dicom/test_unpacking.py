import gzip
import io
import random
import shutil
import tracemalloc
import zipfile
import zlib
from types import SimpleNamespace

import pydicom
import pytest
from pydicom import uid

from model_core.dicom.parsing import unpacking
from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.parsing.headers import HeaderParser
from model_core.dicom.parsing.instances import read_header
from model_core.dicom.parsing.unpacking import InputFile, Unpacker, compute_unpacked_size
from model_core.errors import McifError
from model_core.io.paths import walk_paths
from tests.dicom import small_study
from tests.dicom.dicom_variants import encode_with_syntax
from tests.studies import build_tar, build_zip, encode_instance, set_attributes
from workers.storage.disk_space import is_disk_full_error


def unpack_archive(archive, directory):
    (directory / "scratch").mkdir()
    (directory / "in.zip").write_bytes(archive)
    return list(Unpacker(directory / "scratch").iter_files([directory / "in.zip"]))


def test_zip_member_names_are_not_used_as_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_IN_MEMORY_BYTES", 0)
    files = unpack_archive(
        build_zip({"../outside": b"a", f"{tmp_path}/absolute": b"b"}, zipfile.ZIP_DEFLATED), tmp_path
    )
    assert [file.content.read_bytes() for file in files] == [b"a", b"b"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["3-0", "3-1", "in.zip", "scratch"]


@pytest.mark.parametrize("archive", [build_zip([b"x" * 600], zipfile.ZIP_DEFLATED), gzip.compress(build_tar([b"x"]))])
def test_unpacking_preserves_reserved_disk_space(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=unpacking.RESERVED_DISK_BYTES + 500))
    with pytest.raises(OSError, match="free disk space") as raised:
        unpack_archive(archive, tmp_path)
    assert is_disk_full_error(raised.value)


def test_deep_nesting_is_rejected(tmp_path):
    archive = b"x"
    for _ in range(5):
        archive = build_zip([archive])
    with pytest.raises(McifError, match=r"input_too_large.*levels"):
        unpack_archive(archive, tmp_path)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_UNPACKED_BYTES"])
def test_limits_are_checked_before_extraction(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(unpacking, limit, 10)
    with pytest.raises(McifError, match="input_too_large"):
        unpack_archive(build_zip([b"xx"] * 20, zipfile.ZIP_DEFLATED), tmp_path)
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    "archive",
    [
        build_zip([b"content"]).replace(b"content", b"damaged"),
        build_zip([b"x"])[:-9],
        build_zip([b"x"], zipfile.ZIP_BZIP2),
    ],
)
def test_invalid_zip_error_names_file(archive, tmp_path):
    with pytest.raises(McifError, match=r"invalid_zip.*in\.zip"):
        unpack_archive(archive, tmp_path)


@pytest.mark.parametrize("archive", [build_tar([b"a" * 600] * 2)[:1536], gzip.compress(build_tar([b"a" * 9999]))[:-9]])
def test_truncated_tar_or_gzip_error_names_file(archive, tmp_path):
    with pytest.raises(McifError, match=r"invalid_zip: The (tar|gzip file) in\.zip is truncated"):
        unpack_archive(archive, tmp_path)


def test_symlinked_directory_is_read_once(tmp_path):
    for name in ("study", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere" / "slice").touch()
    (tmp_path / "study" / "pet").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "study" / "loop").symlink_to(tmp_path / "study")
    assert [path.name for path in walk_paths([tmp_path / "study"])] == ["slice"]


def test_deflated_file_size_is_counted_in_bounded_memory(tmp_path, monkeypatch):
    image, megabytes = small_study.make_series()[0][0], 64
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    encoded = encode_instance(image)
    start = 144 + int.from_bytes(encoded[140:144], "little")
    body = zlib.decompress(encoded[start:], -zlib.MAX_WBITS) + bytes(megabytes * 2**20)
    (path := tmp_path / "bomb").write_bytes(encoded[:start] + zlib.compress(body, 1, -zlib.MAX_WBITS))
    monkeypatch.setattr(unpacking, "MAX_IN_MEMORY_BYTES", 2**20)
    tracemalloc.start()
    try:
        assert read_header(InputFile("bomb", path)).SOPInstanceUID == image.SOPInstanceUID
        assert compute_unpacked_size(InputFile("bomb", path), 2**30) == start + len(body)
        assert next(Unpacker(tmp_path).iter_files([path])).size == start + len(body)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_BYTES", 2**22)
    for count in (
        lambda: compute_unpacked_size(InputFile("bomb", path), 2**22),
        lambda: list(Unpacker(tmp_path).iter_files([path])),
    ):
        with pytest.raises(McifError, match="input_too_large"):
            count()


@pytest.mark.parametrize("threshold_bytes", [0, 2**20])
def test_deflated_member_crc_and_declared_size_are_enforced(threshold_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "STREAMING_THRESHOLD_BYTES", threshold_bytes)
    content = bytes(range(256)) * 9
    archive = build_zip([content, b""], zipfile.ZIP_DEFLATED)
    assert [file.read(0, 9999) for file in unpack_archive(archive, tmp_path)] == [content, b""]
    for original, forged in ((len(content), 99), (zlib.crc32(content), 1)):
        (tmp_path / "in.zip").write_bytes(
            archive.replace(*(value.to_bytes(4, "little") for value in (original, forged)))
        )
        with pytest.raises(McifError, match="invalid_zip"):
            list(Unpacker(tmp_path).iter_files([tmp_path / "in.zip"]))


def test_damaged_member_of_a_nested_zip_is_rejected(tmp_path):
    with pytest.raises(McifError, match="invalid_zip"):
        unpack_archive(build_zip([build_zip([b"original"])]).replace(b"original", b"modified"), tmp_path)


@pytest.mark.parametrize("comment_bytes", [0, 3000, 9000])
def test_cached_header_parsing_matches_pydicom(comment_bytes):
    ct, pet = small_study.make_series()
    images, parser = [*ct[:3], *pet[:3], *ct[3:6]], HeaderParser()
    set_attributes(images, ImageComments="a" * comment_bytes, PatientComments="b" * comment_bytes)
    set_attributes(images[1::3], StudyDescription="Another", SpecificCharacterSet="ISO_IR 100")
    for file in map(encode_instance, images):
        assert read_header(InputFile("image", file), parser) == pydicom.dcmread(io.BytesIO(file))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_header_templates_match_pydicom_when_elements_vary(syntax):
    rng, parser, image = random.Random(0), HeaderParser(), small_study.make_series()[0][0]
    for number in range(40):
        image.ImageComments = "é" * rng.choice([0, 3, 8, 8, 4100, 9000])
        image.SpecificCharacterSet = rng.choice(["ISO_IR 100", "ISO_IR 192", "ISO_IR 192"])
        image.ReferencedImageSequence = [make_dataset(CodeMeaning="é" * rng.randrange(3))] * rng.randrange(3)
        image["ReferencedImageSequence"].is_undefined_length = rng.random() < 0.7
        set_attributes([image], InstanceNumber=number * 7, SliceLocation=rng.choice([..., 1, 1, 1]))
        file = encode_with_syntax(image, syntax)
        assert read_header(InputFile("image", file), parser) == pydicom.dcmread(io.BytesIO(file))


def test_parsed_header_has_the_same_state_as_a_constructed_dataset():
    file = encode_instance(small_study.make_series()[0][0])
    first, second = (read_header(InputFile("image", file)) for _ in range(2))
    assert vars(first).keys() == vars(pydicom.FileDataset(io.BytesIO(file), {})).keys()
    assert not [name for name, value in vars(first).items() if isinstance(value, dict) and value is vars(second)[name]]
