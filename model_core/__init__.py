"""Image I/O, inference, segmentation and measurement. This package depends on neither HTTP nor Redis."""

__version__ = "0.3.0"
