"""Convert PET pixel values to SUV: body size, tracer, injected dose and decay correction."""
