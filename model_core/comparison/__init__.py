"""Comparison of two studies of one patient: registration, lesion matching and PERCIST."""
