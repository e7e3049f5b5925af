"""CST, a multitask framework for transformer-based detection and segmentation."""
