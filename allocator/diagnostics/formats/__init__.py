"""Readers and writers for the two file formats: RMM's log and PyTorch's snapshot.

`docs/formats.md` defines both. A file that one release has saved must open in every later one.
"""
