"""Match classes between datasets and a parent model, and transfer the parent's output layers to a new class list."""

import re
from collections.abc import Sequence

from torch import Tensor

from model_core.training.datasets.cases import Dataset

# A review's classes besides the tumour. Any other sole class of a dataset is taken for another name of the tumour.
DISTINCT_CLASSES = {"node", "metastasis"}
# The output layers of all networks that have entries for the background and each class.
CLASS_SCORE_LAYER = re.compile(r"(cls_score|^head\.part\.outputs\.0|classify\.\d+)\.(weight|bias)$")
CLASS_BOX_LAYER = re.compile(r"box_predictor\.bbox_pred\.")
CLASS_MASK_LAYER = re.compile(r"mask_fcn_logits\.|class_codes$")
NEW_CLASS_LOGIT_OFFSET = -5.0  # a new class starts with under 1% of the probability of the class that it copies


def merge_classes(datasets: Sequence[Dataset], parent_classes: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return a run's classes: the parent's, unless the datasets rename them, followed by the new ones."""
    names = tuple(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    if all(len(dataset.classes) <= 1 for dataset in datasets) and DISTINCT_CLASSES.isdisjoint(names):
        names = names[:1]
    is_renamed = set(names).isdisjoint(parent_classes) and not DISTINCT_CLASSES.issuperset(names)
    return names if is_renamed else tuple(dict.fromkeys(parent_classes + names)) or ("lesion",)


def map_class_labels(classes: tuple[str, ...], dataset: Dataset) -> list[int]:
    """Return the label value in `dataset` of each of `classes`, or -1 for a class that it lacks."""
    names = dataset.classes
    if len(names) == 1 and names[0] not in classes:  # merged with another dataset's sole class
        names = tuple(name for name in classes if name not in DISTINCT_CLASSES)[:1]
    return [names.index(name) + 1 if name in names else -1 for name in classes]


def match_parent_classes(classes: tuple[str, ...], parent_classes: tuple[str, ...]) -> list[int | None]:
    """Return the parent's label for each of `classes`, or None for a new class.

    If no name matches, the first class that is not one of DISTINCT_CLASSES continues the parent's first class.
    """
    if set(classes).isdisjoint(parent_classes):
        renamed = min(classes, key=lambda name: name in DISTINCT_CLASSES)
        return [1 if name == renamed else None for name in classes]
    return [parent_classes.index(name) + 1 if name in parent_classes else None for name in classes]


def remap_class_weights(
    weights: dict[str, Tensor], parent_class_count: int, parent_labels: list[int | None]
) -> dict[str, Tensor]:
    """Return `weights` for a network with one class per entry of `parent_labels`. A new class copies label 1."""
    source_labels = [0, *(label or 1 for label in parent_labels)]
    new_labels = [label for label, parent_label in enumerate(parent_labels, start=1) if parent_label is None]
    remapped = dict(weights)
    for name, tensor in weights.items():
        if any(layer.search(name) for layer in (CLASS_SCORE_LAYER, CLASS_BOX_LAYER, CLASS_MASK_LAYER)):
            axis, values_per_class = int(name.endswith("class_codes")), 4 if CLASS_BOX_LAYER.search(name) else 1
            by_class = tensor.movedim(axis, 0).unflatten(0, (-1, parent_class_count + 1, values_per_class))
            by_class = by_class[:, source_labels]
            if CLASS_SCORE_LAYER.search(name) and name.endswith("bias"):
                by_class[:, new_labels] += NEW_CLASS_LOGIT_OFFSET
            remapped[name] = by_class.flatten(0, 2).movedim(0, axis)
    return remapped
