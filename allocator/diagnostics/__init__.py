"""Snapshots, traces and the report. These only read an allocator."""
