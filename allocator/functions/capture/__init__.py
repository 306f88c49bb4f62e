"""Captures a function as graphs with eager calls between them, and replays those.

A capture runs on stand-ins: arrays at addresses of their own, in place of the arguments. An address
in a node then shows which argument it came from. An argument that the function also reaches by
another name keeps its own address instead (`aliases.py`). A `Confinement` refuses work on other
streams, and `OtherDevices` on other devices.

`History` decides which results a replay can write in place. The others are copied out: small views
of large blocks, and those that were made before a cut or are also kept.

A function with eager calls is one capture of several segments, so scratch is reused across the
cuts. Each segment but the last is launched as it ends, and the pool is held from the first to the
last. Arrays that outlive the capture keep their contents when their pages are swapped, which waits
for those launches.

The warm-up notes a digest of each upload, and the capture turns each into a copy from memory that
the graph holds.
"""
