"""A synthetic PET/CT study, for the demo, export validation and tests."""
