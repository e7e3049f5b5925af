"""Read DICOM studies, select series, convert PET to SUV, and write results as DICOM objects."""
