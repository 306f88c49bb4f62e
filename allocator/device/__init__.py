"""The only code that talks to a device. `base.py` says what the rest of the package may ask."""
