"""The DICOM listener: C-STORE and C-ECHO."""
