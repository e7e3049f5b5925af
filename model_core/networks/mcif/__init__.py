"""MCIF-Transformer Mask R-CNN (Lu and Zhou)."""
