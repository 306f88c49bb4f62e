"""Helpers that know nothing of devices or of the cache, and import nothing else of the package."""
