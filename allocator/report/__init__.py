"""Replays traces without a GPU, and writes one self-contained page about a trace or a snapshot.

`case` finds the moment to show, and `trends` finds how memory was changing then. `diagnosis` puts
the cause into words, and tests its advice with `replay`. `page` draws the result.
"""
