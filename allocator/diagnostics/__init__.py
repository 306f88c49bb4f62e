"""Snapshots and recorded events. Nothing here changes what an allocator does."""
