"""One device's cache: where its memory comes from, and when it goes back. Start at `cache.py`."""
