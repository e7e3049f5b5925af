"""Fuzz targets for the project's own parsers. Each accepts any bytes, and raises only for a bug."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from model_core.dicom.parsing.frames import make_dataset
from model_core.dicom.parsing.headers import HeaderParser
from model_core.dicom.parsing.instances import read_header
from model_core.dicom.segmentations.structures import list_structures, select_label_objects
from model_core.errors import McifError
from model_core.imaging.geometry import Grid, Volume
from model_core.imaging.mask_resampling import resample_mask_parts
from model_core.io.input_files import InputFile
from model_core.result import MaskSlice, Rle
from model_core.segmentation.lesion_masks import CroppedMask
from service.dimse.association import Association
from tests.dicom import mask_files, small_study
from tests.studies import encode_instance, set_pixels
from workers.delivery.dimse import connection as pdu
from workers.delivery.dimse.associate_pdu import PROPOSED_CONTEXT, VERIFICATION, AssociatePdu, PresentationContext
from workers.delivery.dimse.messages import C_STORE, DimseRequest

GRID = Grid.from_affine(np.array([[0, 0, 2, -20], [0, 2, 0, -20], [3, 0, 0, -6], [0, 0, 0, 1.0]]), (6, 21, 21))
MASK = Volume(np.pad(np.ones((2, 5, 5), bool), [(2, 2), (8, 8), (8, 8)]), GRID)


def parse_header(content):
    """Compare pydicom's parse of `content` with one by the templates of the seeds, and one by its own template."""
    parser = HeaderParser()
    for seed in make_header_seeds():
        read_header(InputFile("seed.dcm", seed), parser)
    expected = _read_header_values(content, HeaderParser())
    assert [_read_header_values(content, parser) for _ in range(2)] == [expected] * 2


def _read_header_values(content, parser):
    with suppress(McifError):
        if (header := read_header(InputFile("a.dcm", content), parser)) is not None:
            return {tag: element[1:4] if element.is_raw else element.VR for tag, element in header.items()}
    return None


@cache
def make_header_seeds():
    instances = [instance for series in small_study.make_series() for instance in series[:2]]
    for instance in instances:
        instance.ReferencedImageSequence = [make_dataset(ReferencedSOPInstanceUID=instance.SOPInstanceUID)]
        instance["ReferencedImageSequence"].is_undefined_length = True
        set_pixels(instance, np.zeros((2, 2)))
    files = [encode_instance(instance) for instance in instances]
    return files + [file[128:] for file in files]


def parse_label_object(content):
    with suppress(McifError):
        dataset = read_header(InputFile("a.dcm", content))
        for structure in list_structures(select_label_objects([] if dataset is None else [dataset])):
            if not structure.is_marker() and (masks := structure.read_masks([GRID])):
                assert resample_mask_parts(masks, GRID, structure.name).voxels.any()


def make_label_object_seeds():
    ct = small_study.make_series()[0]
    contours = [mask_files.make_circle([1, 1, z], radius_mm, 5) for z, radius_mm in ((0, 9), (0, 3), (3, 5))]
    segs = [mask_files.make_seg(ct, MASK, kind) for kind in ("BINARY", "FRACTIONAL", "LABELMAP")]
    return [encode_instance(labels) for labels in (mask_files.make_rtstruct(ct, {"GTV": contours}), *segs)]


def parse_run_lengths(content):
    mask_slice = MaskSlice(slice_index=0, mask=Rle(size=GRID.shape[1:], counts=content.decode("latin-1")))
    with suppress(McifError):
        cropped = CroppedMask.from_rle([mask_slice], GRID)
        assert np.array_equal(CroppedMask.from_rle(cropped.to_rle(GRID), GRID).mask.voxels, cropped.mask.voxels)


def make_run_length_seeds():
    mask_slices = CroppedMask(tuple(slice(0, size) for size in GRID.shape), MASK).to_rle(GRID)
    return [mask_slices[0].mask.counts.encode()]


class MockSocket:
    """Receives `content`, and records what is sent."""

    def __init__(self, content=b""):
        self.sent = io.BytesIO()
        self.recv_into, self.send = io.BytesIO(content).readinto, self.sent.write
        self.setsockopt = self.settimeout = lambda *_: None


def parse_association(content):
    association = Association(MockSocket(content), 60)
    with suppress(pdu.ProtocolError, pdu.AssociationEndedError, pdu.ConnectionLostError):
        association.accept(association.read_proposal())
        while request := association.read_request():
            if request.has_data_set:
                request.encode_file_header(association.transfer_syntax)
                list(association.read_data_set())
            association.respond(request, 0)


def make_association_seeds():
    contexts = [PresentationContext(1, VERIFICATION, ["1.2.840.10008.1.2"]), PresentationContext(3, "1.2.3", ["1.2"])]
    connection = pdu.PduConnection(mock_socket := MockSocket(), 60)
    connection.write_pdu(pdu.ASSOCIATE_REQUEST, AssociatePdu("MCIF", "PEER", contexts).encode(PROPOSED_CONTEXT))
    connection.write_message(3, DimseRequest(C_STORE, b"\1\0", b"1.2.3", b"1.2.4", True).encode(), bytes(16))
    connection.write_pdu(pdu.RELEASE_REQUEST)
    return [mock_socket.sent.getvalue()]


class Target(NamedTuple):
    parse: Callable
    make_seeds: Callable


TARGETS = {
    "headers": Target(parse_header, make_header_seeds),
    "contours": Target(parse_label_object, make_label_object_seeds),
    "run_lengths": Target(parse_run_lengths, make_run_length_seeds),
    "upper_layer": Target(parse_association, make_association_seeds),
}
