"""Write a result as DICOM objects."""
