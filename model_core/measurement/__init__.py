"""Measurements of lesions, reference regions and other uptake."""
