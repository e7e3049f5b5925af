"""Export a training run as a bundle of ONNX graphs."""
