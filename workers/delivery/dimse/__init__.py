"""The DICOM upper layer (PS3.8) and DIMSE messages (PS3.7), shared by the listener and the C-STORE client."""
