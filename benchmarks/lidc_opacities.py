"""Label as `ignore` the real opacities of lidc-chests that its radiologists, who outlined only nodules, left out.

Usage: python -m benchmarks.lidc_opacities LIDC_CHESTS_DIRECTORY

The label files are changed in place, and a second run changes nothing. The spheres in lidc_opacities.csv are
model-labelled. They are frozen, so that results stay comparable between models.
"""

import csv
import sys
from pathlib import Path

import nibabel
import numpy as np

IGNORE_VALUE = 2
LPS_TO_RAS = np.array([-1, -1, 1])


def mark_sphere(path: Path, centre_lps_mm: np.ndarray, radius_mm: float) -> None:
    image = nibabel.load(path, mmap=False)
    labels = np.asarray(image.dataobj)
    centre_index = nibabel.affines.apply_affine(np.linalg.inv(image.affine), centre_lps_mm * LPS_TO_RAS)
    axes = zip(labels.shape, centre_index, image.header.get_zooms(), strict=True)
    x, y, z = np.ix_(*(np.float32((np.arange(size) - centre) * spacing) ** 2 for size, centre, spacing in axes))
    if (is_unmarked := (x + y + z <= radius_mm**2) & (labels == 0)).any():
        labels[is_unmarked] = IGNORE_VALUE
        nibabel.save(nibabel.Nifti1Image(labels, image.affine, image.header), path)


def main(directory: Path) -> None:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            centre = np.array([float(row[f"{axis}_mm"]) for axis in "xyz"])
            mark_sphere(directory / "labelsTr" / f"{row['case']}.nii", centre, float(row["radius_mm"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
