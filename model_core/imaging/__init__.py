"""Volume geometry, resampling, lung and body masks, and plausibility checks of pixel values."""
