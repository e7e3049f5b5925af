"""Datasets, augmentation, training, evaluation and export. Requires the `train` extra."""
