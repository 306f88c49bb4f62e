"""The backend for an NVIDIA GPU. Importing any of it needs CuPy and cuda-bindings."""
