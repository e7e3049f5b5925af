"""Read masks from DICOM SEG and RTSTRUCT instances."""
