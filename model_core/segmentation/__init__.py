"""Lesion masks that do not come from a model: imported mask files and seed segmentation."""
