"""Hard negative mining: find the initial network's false positives, so that fine-tuning can oversample them."""

import numpy as np
import torch

from model_core.imaging.geometry import Array
from model_core.inference.preprocessing import SIZE_MULTIPLE
from model_core.networks.detector import Detector
from model_core.progress import ProgressCallback
from model_core.training.samples.batches import BatchDataset
from model_core.training.samples.sample import Sample

MIN_HARD_NEGATIVE_SCORE = 0.1  # low, because false positives on training cases rarely have high scores
SLAB_MM = 2.5


@torch.no_grad()
def mine_hard_negatives(network: Detector, batches: BatchDataset, max_slices: int, progress: ProgressCallback) -> Array:
    """Return the (n, 4) case, slice, row and column of false positives in up to `max_slices` random slices.

    Single-slice cases are skipped, because they often have only one of their lesions labelled.
    """
    cases, device = batches.generator.cases, next(network.parameters()).device
    volume_lengths = [
        (case_index, len(case.ct.voxels)) for case_index, case in enumerate(cases) if len(case.ct.voxels) > 1
    ]
    slices = [
        (case_index, slice_index) for case_index, slice_count in volume_lengths for slice_index in range(slice_count)
    ]
    selected_slices = np.random.default_rng(batches.seed).permutation(slices)[:max_slices]
    hard_negatives = []
    for done_count, (case_index, slice_index) in enumerate(selected_slices):
        progress("mine hard negatives", done_count / len(selected_slices))
        sample = batches.generator.extract_sample(cases[case_index], slice_index, SLAB_MM)
        image = batches.encode_images([sample]).to(device)
        padding = [side for size in image.shape[:1:-1] for side in (0, -size % SIZE_MULTIPLE)]
        image = torch.nn.functional.pad(image, padding, mode="replicate")
        detections = network.detect(image, torch.tensor(MIN_HARD_NEGATIVE_SCORE, device=device))
        for box in detections.boxes[detections.scores >= MIN_HARD_NEGATIVE_SCORE].cpu().numpy().astype(int):
            if _is_unlabelled(sample, box):
                hard_negatives.append([case_index, slice_index, *(box[:2] + box[2:])[::-1] // 2])
    return np.array(hard_negatives, int).reshape(-1, 4)


def _is_unlabelled(sample: Sample, box: Array) -> bool:
    """Return whether `box` has no ignored pixel and no lesion in any near plane.

    A detection just beyond a lesion's last slice is a boundary error rather than a false positive.
    """
    bounding_box = (..., slice(box[1], box[3] + 1), slice(box[0], box[2] + 1))
    return not (sample.lesions[bounding_box].any() or sample.ignored[bounding_box].any())
