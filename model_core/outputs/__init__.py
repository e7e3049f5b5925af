"""Output files: job artifacts, rendered images and tables."""
