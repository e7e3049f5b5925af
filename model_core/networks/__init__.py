"""PyTorch network definitions, for training and export. Inference never imports this package."""
