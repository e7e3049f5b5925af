"""Inserted lesions must change the CT under their label, and must not change distant pixels."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from model_core.imaging.geometry import Grid, Volume
from model_core.phantom.chest import phantom
from model_core.training.samples.adjacent_slices import synthesize_adjacent_slices
from model_core.training.samples.distractors import add_distractor
from model_core.training.samples.paste import paste_lesion
from model_core.training.samples.pools import PreparedCase
from model_core.training.samples.sample import AnatomyMasks, Sample
from model_core.training.samples.sites import InsertionSite, sample_central_site, sample_lung_site
from model_core.training.samples.synthetic_lesions import fill_with_tissue, synthesize_lesion

PIXEL_MM, LUNG_HU = 1.6, -850
HEIGHTS = np.array([-4.0, 0, 4, -15, 15])
SEEDS = range(25)


def make_rod_donor(slice_mm=1.25, hu=40):
    """Return a donor with a class-2 cylindrical lesion, 14 mm in diameter and 45 mm long on the z axis."""
    affine = np.array([[0, 0, PIXEL_MM, 0], [0, PIXEL_MM, 0, 0], [slice_mm, 0, 0, 0], [0, 0, 0, 1]])
    grid = Grid.from_affine(affine, (round(60 / slice_mm), 80, 90))
    z, y, x = (np.indices(grid.shape).T - [grid.shape[0] // 2, 30, 55]).T
    inside = (np.hypot(y, x) * PIXEL_MM < 7) & (np.abs(z) * slice_mm < 22.5)
    lesions = [Volume(fraction.astype(np.uint8), grid) for fraction in (0 * inside, 255 * inside)]
    return PreparedCase(0, "donor", Volume(np.where(inside, hu, LUNG_HU).astype(np.int16), grid), None, lesions)


def make_sample(hu, classes=1):
    ignored = np.zeros(hu.shape[1:], np.float32)
    return Sample(
        hu.astype(np.float32),
        HEIGHTS[: len(hu)],
        np.zeros((classes, 3, *hu.shape[1:]), np.float32),
        ignored,
        None,
        PIXEL_MM,
    )


def paste_into_empty_lung(donor, seed, centre=(32, 32)):
    sample = make_sample(np.full((5, 64, 64), LUNG_HU), classes=2)
    site = InsertionSite(sample, np.array(centre), np.ones((64, 64), np.float32), is_central=False)
    paste_lesion(site, donor, donor.ct.grid.shape[0] // 2, np.random.default_rng(seed))
    return sample


def measure_elongation(sample):
    pixels = np.argwhere(sample.lesions[1, 1] > 0.5)
    return np.sqrt(np.divide(*np.linalg.eigvalsh(np.cov(pixels.T) + np.eye(2) / 12)[::-1])) if len(pixels) > 9 else 1


@pytest.mark.parametrize("centre", [(32, 32), (20, 45), (0, 63)])
def test_pasted_lesion_keeps_class_and_aligns_with_label(centre):
    donor = make_rod_donor()
    samples = [paste_into_empty_lung(donor, seed, centre) for seed in SEEDS]
    hu, lesions = np.array([sample.hu[:3] for sample in samples]), np.array([sample.lesions for sample in samples])
    assert not lesions[:, 0].any()
    assert hu[lesions[:, 1] > 0.9].min() > LUNG_HU + 150
    assert hu[lesions[:, 1] == 0].max() < LUNG_HU + 100
    assert np.unravel_index(lesions[:, 1, 1].sum(axis=0).argmax(), (64, 64)) == pytest.approx(centre, abs=3)


def test_only_thin_slice_donors_are_resampled_obliquely():
    thin, thick = (
        np.percentile([measure_elongation(paste_into_empty_lung(donor, seed)) for seed in SEEDS], 90)
        for donor in (make_rod_donor(1.25), make_rod_donor(5))
    )
    assert thick < 2 < thin


def test_lesion_without_contrast_is_not_pasted():
    donor = make_rod_donor(hu=LUNG_HU)
    assert not any(paste_into_empty_lung(donor, seed).lesions.any() for seed in SEEDS)


@pytest.mark.parametrize(("sample_site", "max_distance_mm"), [(sample_lung_site, 5), (sample_central_site, 22)])
def test_synthetic_lesion_is_near_lung_and_changes_only_labelled_pixels(sample_site, max_distance_mm):
    ct = phantom()[0]
    hu, pixel_mm = ct.voxels[28:31].astype(np.float32), ct.grid.pixel_mm[0]
    masks = AnatomyMasks.from_slice(hu[1], pixel_mm)
    lung_distance_mm = ndimage.distance_transform_edt(~masks.lung) * pixel_mm
    labelled = np.zeros(hu.shape[1:], bool)
    for seed in SEEDS:
        sample, rng = replace(make_sample(hu), pixel_mm=pixel_mm), np.random.default_rng(seed)
        synthesize_lesion(sample_site(sample, masks, rng), rng)
        labelled |= sample.lesions[0, 1] > 0.5
        assert np.array_equal(sample.hu[sample.lesions[0] == 0], hu[sample.lesions[0] == 0])
    assert lung_distance_mm[labelled].max() < max_distance_mm


def test_slightly_negative_occupancy_fills_no_pixels():
    sample = make_sample(np.full((3, 8, 8), LUNG_HU))
    fill_with_tissue(sample, np.full((3, 8, 8), -1e-7, np.float32), 40, np.random.default_rng(0))
    assert (sample.hu == LUNG_HU).all()


def test_lesion_without_contrast_is_not_synthesized():
    for seed in SEEDS:
        sample = make_sample(np.full((3, 64, 64), 40))
        site = InsertionSite(sample, np.array([32, 32]), np.ones((64, 64), np.float32), is_central=True)
        synthesize_lesion(site, np.random.default_rng(seed))
        assert not sample.lesions[0, 1].any()


@pytest.mark.parametrize("sample_site", [sample_lung_site, sample_central_site])
def test_slice_without_lung_has_no_insertion_site(sample_site):
    sample = make_sample(np.zeros((3, 64, 64)))
    assert sample_site(sample, AnatomyMasks.from_slice(sample.hu[1], PIXEL_MM), np.random.default_rng(0)) is None


def test_single_slice_lesion_is_pasted_as_sphere():
    donor = make_rod_donor(slice_mm=60)
    areas = np.array([(paste_into_empty_lung(donor, seed).hu > LUNG_HU + 150).sum(axis=(1, 2)) for seed in SEEDS])
    assert (areas[:, [0, 2]] <= areas[:, 1:2]).all()
    assert 0 < areas[:, 0].mean() < 0.8 * areas[:, 1].mean()
    assert not areas[:, 3:].any()


def test_distractor_fills_part_of_lung_without_label():
    hu = phantom()[0].voxels[28:31]
    masks, filled_counts = AnatomyMasks.from_slice(hu[1], PIXEL_MM), []
    for seed in SEEDS:
        add_distractor(sample := make_sample(hu), masks, np.random.default_rng(seed))
        assert not sample.lesions.any()
        assert not (sample.hu != hu)[:, ~ndimage.binary_dilation(masks.lung, np.ones((3, 3)), iterations=4)].any()
        filled_counts.append(np.count_nonzero(sample.hu[1] - hu[1] > 300))
    assert np.median(filled_counts) > 50


def test_nodule_and_label_shrink_together_in_synthetic_adjacent_slices():
    hu = phantom()[0].voxels[[45, 45, 45]]
    sample = make_sample(hu)
    masks = AnatomyMasks.from_slice(hu[1], PIXEL_MM)
    sample.lesions[0] = nodule = ndimage.binary_opening(masks.lung & (hu[1] > -200), iterations=4)
    synthesize_adjacent_slices(sample, masks, np.random.default_rng(0))
    labelled, solid = sample.lesions[0].sum(axis=(1, 2)), ((sample.hu > -400) & nodule).sum(axis=(1, 2))
    assert np.array_equal(sample.hu[1], hu[1])
    assert 100 < labelled[[0, 2]].max() < labelled[1]
    assert solid == pytest.approx(labelled, rel=0.15)
