"""Readers for labelled datasets. Each converts one directory layout to the `Dataset` of `cases.py`."""
