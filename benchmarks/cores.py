"""Keeps the speed of one processor core from deciding a comparison.

On a shared host one core can be 1.7 times slower for seconds, and a thread tends to stay put. So
every side of a comparison runs a round on the same core, and the next round on the next core.
"""

import os


def move_to_a_core(round_number):
    """Move the calling thread to this round's core, without staying bound to it."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[round_number % len(cores)]])
    os.sched_setaffinity(0, cores)
