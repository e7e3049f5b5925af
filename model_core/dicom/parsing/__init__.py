"""Unpack input files, parse DICOM headers and decode pixel data."""
