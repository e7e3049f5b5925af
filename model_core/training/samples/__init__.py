"""Training sample generation: slice sampling, lesion insertion, PET simulation and augmentation."""
