"""Training of the refiner: the 3D network that rescores and resegments the detector's candidates."""
