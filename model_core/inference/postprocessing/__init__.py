"""Post-processing steps that turn 2D detections into 3D lesions."""
