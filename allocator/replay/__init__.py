"""Replays traces through an allocator, without a GPU."""
