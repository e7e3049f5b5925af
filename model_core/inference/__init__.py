"""Preprocessing, ONNX inference, and post-processing of 2D detections into 3D lesions."""
