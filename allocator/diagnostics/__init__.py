"""Snapshots and recorded events. Nothing here changes what an allocator does.

- `recorder` records a live allocator's events, and `holders` names the variables behind its arrays.
- `snapshot` is memory at one instant, in the types of `records`. `rewind` rebuilds an earlier one.
- `trace` is a program's requests, as a replay takes them.
- `loading` opens a user's file, through `files` and the readers in `formats/`.
"""
