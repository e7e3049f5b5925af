"""Operating system access: CPU and GPU counts, the memory allocator, durable writes and process control."""
