"""Readers and writers for the two file formats: RMM's log and PyTorch's snapshot."""
