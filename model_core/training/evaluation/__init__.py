"""Evaluate a bundle on labelled data with the production inference pipeline."""
