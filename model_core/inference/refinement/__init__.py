"""The second stage: a 3D network that rescores and resegments candidates, and segments seed points on CT."""
