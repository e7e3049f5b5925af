"""File input and output: archives, NIfTI, NRRD and run-length encoded masks."""
