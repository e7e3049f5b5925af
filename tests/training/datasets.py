"""Small labelled datasets generated from the phantom."""

import json

import numpy as np
import torch

from model_core.imaging.geometry import Volume
from model_core.imaging.resampling import resample
from model_core.io.nifti import write_image, write_labels
from model_core.networks.targets import Targets
from model_core.phantom.chest import phantom
from tests.studies import RIGHT_NODULE


def make_labelled_slab():
    """Return the CT, SUV and label volumes of a slab through the right nodule, on one grid."""
    ct, suv = phantom()
    ct = ct.crop((slice(38, 52), slice(32, 224), slice(0, 256)))
    distances = np.linalg.norm(
        ct.grid.to_points(np.indices(ct.grid.shape).reshape(3, -1).T) - RIGHT_NODULE.centre_mm, axis=1
    )
    return (
        ct,
        resample(suv, ct.grid),
        Volume((distances <= RIGHT_NODULE.radius_mm).reshape(ct.grid.shape).astype(np.uint8), ct.grid),
    )


def write_nnunet_dataset(directory, names=("a", "b")):
    ct, suv, labels = make_labelled_slab()
    for subdirectory in ("imagesTr", "labelsTr"):
        (directory / subdirectory).mkdir(parents=True)
    for name in names:
        for channel, volume in enumerate((ct, suv)):
            write_image(volume, directory / "imagesTr" / f"{name}_{channel:04}.nii", 0)
        write_labels(labels, directory / "labelsTr" / f"{name}.nii")
    (directory / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "CT", "1": "SUV"}, "labels": {"background": 0, "tumor": 1}})
    )
    return directory


def make_targets(lesions, rows, columns):
    """Build targets from one list of (class label, box) per image. Each mask fills its box except for a margin."""
    max_lesion_count = max(1, *map(len, lesions))
    targets = Targets(
        torch.zeros(len(lesions), max_lesion_count, 4),
        torch.zeros(len(lesions), max_lesion_count, dtype=torch.int64),
        torch.zeros(len(lesions), rows, columns, dtype=torch.uint8),
    )
    for image, image_lesions in enumerate(lesions):
        for lesion_index, (label, (x0, y0, x1, y1)) in enumerate(image_lesions):
            targets.boxes[image, lesion_index], targets.labels[image, lesion_index] = (
                torch.tensor([x0, y0, x1, y1]),
                label,
            )
            targets.instances[image, y0 + 2 : y1 - 1, x0 + 2 : x1 - 1] = lesion_index + 1
    return targets
