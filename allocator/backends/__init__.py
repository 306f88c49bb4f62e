"""The only code that talks to a device: CUDA and the host, behind one protocol."""
