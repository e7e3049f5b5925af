"""Seeded mutations of the phantom's files: each gives the baseline volumes, a warning or an error."""

import gzip
import io
import random
import zipfile
from itertools import product

import numpy as np
import pytest
from pydicom import uid
from pydicom.dataelem import DataElement
from pydicom.multival import MultiValue

from model_core.errors import McifError
from tests.dicom import small_study
from tests.dicom.dicom_variants import encode_with_syntax
from tests.dicom.small_study import get_warning_codes, has_baseline_volumes, read_scan
from tests.studies import assign_new_series_uids, build_tar, build_zip, copy_instances, encode_instance, set_attributes

NATIVE = (uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian)
COMPRESSED = (uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless)


def partition_randomly(items, rng):
    """Partition `items` into contiguous, round-robin or random groups."""
    count, length = rng.choice([2, 3, 5, len(items)]), len(items)
    choose_part = rng.choice(
        [lambda index: index * count // length, lambda index: index % count, lambda index: rng.randrange(count)]
    )
    numbers = list(map(choose_part, range(length)))
    return [
        [item for item, item_number in zip(items, numbers, strict=True) if item_number == number]
        for number in sorted({*numbers})
    ]


def split_into_series(images, rng):
    for part in partition_randomly(images, rng):
        set_attributes(part, SeriesInstanceUID=f"2.25.{rng.getrandbits(64)}", SeriesNumber=rng.randrange(99))


def rewrite_numbers(images, rng):
    for part in partition_randomly(images, rng):
        set_attributes(part, AcquisitionNumber=rng.randrange(9), InstanceNumber=rng.randrange(999))


def round_positions(images, rng):
    for image in rng.choice(partition_randomly(images, rng)):
        image.ImagePositionPatient = [round(value, 1) for value in image.ImagePositionPatient]


def shift_dates(images, rng):
    for keyword in rng.sample(["StudyDate", "SeriesDate", "AcquisitionDate"], 2):
        set_attributes(images, **{keyword: rng.choice(["", ..., "19000101", "00010101", "20250102"])})


def append_duplicates(images, rng):
    copies = copy_instances(rng.sample(images, 4))
    for copy in copies[:2]:
        set_attributes(
            assign_new_series_uids([copy]),
            SeriesInstanceUID=next(
                image.SeriesInstanceUID for image in images if image.ImagePositionPatient == copy.ImagePositionPatient
            ),
        )
    images += copies


def encode_randomly(image, rng):
    if (chance := rng.random()) < 0.05:
        image.compress(rng.choice(COMPRESSED), generate_instance_uid=False)
    file = encode_with_syntax(image, rng.choice(NATIVE)) if chance > 0.85 else encode_instance(image)
    return gzip.compress(file, 1) if rng.random() < 0.1 else file


def test_equivalent_mutations_give_baseline_volumes(full_run):
    for seed in range(300 if full_run else 12):
        rng, series = random.Random(seed), small_study.make_series()
        for images, change in product(
            series, (split_into_series, rewrite_numbers, round_positions, shift_dates, append_duplicates)
        ):
            if rng.random() < 0.5:
                change(images, rng)
        files = [encode_randomly(image, rng) for images in series for image in images]
        rng.shuffle(files)
        pack = rng.choice([build_tar, build_zip, lambda part: build_zip(part, zipfile.ZIP_DEFLATED)])
        scan = read_scan([pack(part) for part in partition_randomly(files, rng)])
        assert has_baseline_volumes(scan), seed
        assert get_warning_codes(scan) == [], seed


def make_conflicting_value(element):
    """Return a well-formed value that differs from the element's."""
    values_by_vr = {
        "UI": "1.2.3",
        "DA": "20240229",
        "TM": "093000",
        "CS": "NONE",
        "LO": "PSMA",
        "PN": "Other",
        "OW": b"\1\0",
    }
    if element.VR in values_by_vr:
        return values_by_vr[element.VR]
    if isinstance(element.value, MultiValue):
        return [element.value[0] + 30, *element.value[1:]]
    return element.value * 2 + 1


def remove_element(dataset, tag):
    del dataset[tag]


def clear_element(dataset, tag):
    dataset[tag].clear()


def corrupt_element(dataset, tag):
    small_study.set_raw_value([dataset], tag, dataset[tag].VR, b"?\\-1e999")


def replace_element(dataset, tag):
    dataset[tag] = DataElement(tag, dataset[tag].VR, make_conflicting_value(dataset[tag]))


def iter_faults():
    """Yield (series index, keyword, mutation, slice index) for each element and mutation, on one slice or "all".

    Replacing a value on all slices is detectable only if another attribute or series cross-checks it.
    """
    cross_checked_keywords = (
        "PatientWeight",
        "SeriesTime",
        "AcquisitionTime",
        "FrameOfReferenceUID",
        "Modality",
        "SOPClassUID",
    )
    cross_checked_keywords += (
        "Rows",
        "Columns",
        "BitsAllocated",
        "SliceThickness",
        "RadionuclideHalfLife",
        "SeriesDescription",
    )
    for series_index, images in enumerate(small_study.make_series()):
        injection_item = small_study.get_injection_items(images)[0] if series_index else []
        for element, mutate, slice_index in product(
            [*images[0], *injection_item],
            (remove_element, clear_element, corrupt_element, replace_element),
            (0, 22, "all"),
        ):
            is_consistent = (
                mutate is replace_element and slice_index == "all" and element.keyword not in cross_checked_keywords
            )
            if not is_consistent and not (element.VR == "SQ" and mutate in (corrupt_element, replace_element)):
                yield series_index, element.keyword, mutate, slice_index


def classify_outcome(series_index, keyword, mutate, slice_index):
    series = small_study.make_series()
    for image in series[series_index] if slice_index == "all" else [series[series_index][slice_index]]:
        mutate(image if keyword in image else small_study.get_injection_items([image])[0], keyword)
    try:
        scan = read_scan([encode_without_validation(image) for images in series for image in images])
    except McifError:
        return "refused"
    if get_warning_codes(scan):
        return "warned"
    return (
        "clean"
        if has_baseline_volumes(scan) or (slice_index == 0 and is_baseline_except_first_slice(scan, series_index))
        else "silent"
    )


def encode_without_validation(image):
    image.save_as(file := io.BytesIO())
    return file.getvalue()


def is_baseline_except_first_slice(scan, series_index):
    """Compare all slices but the first, which lies below the lungs and so may be skipped."""
    actual, expected = (
        (compared.ct, compared.suv)[series_index] for compared in (scan, small_study.read_baseline_scan())
    )
    count = len(expected.voxels) - 1
    return np.allclose(actual.voxels[-count:], expected.voxels[1:], rtol=0.01, atol=1e-4)


@pytest.mark.timeout(3600)
def test_corrupt_element_never_changes_volumes_without_warning(full_run):
    all_faults = list(iter_faults())
    outcomes = {
        fault: classify_outcome(*fault)
        for fault in (all_faults if full_run else random.Random(0).sample(all_faults, 30))
    }
    assert [fault for fault, outcome in outcomes.items() if outcome == "silent"] == []
    assert {"clean", "refused"} <= set(outcomes.values())
