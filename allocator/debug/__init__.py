"""The debug mode: guard bytes, poison, and a quarantine for freed blocks."""
