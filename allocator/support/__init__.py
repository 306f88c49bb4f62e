"""Helpers that know nothing of devices: sizes, text tables, call sites and a lock."""
