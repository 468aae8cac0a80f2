"""The fallback beneath torch's CUDA allocator: where the GPU has no room, it hands out host memory."""
