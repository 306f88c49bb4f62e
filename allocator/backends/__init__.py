"""The only code that talks to a device: CUDA and a simulator, behind the protocols in `base`."""
