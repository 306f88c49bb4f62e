"""Recorded events name their thread as RMM's logs do, by the kernel's id."""

import csv
import threading

import pytest

from tests.rigs import run_python


@pytest.mark.growth("chunks")
def test_a_log_names_each_thread_by_its_native_id(host, tmp_path):
    pool = host.pool()
    other = threading.Thread(target=pool.malloc, args=(20,))
    with pool.record_events(tmp_path / "t.csv"):
        pool.malloc(10)
        other.start()
        other.join()
    rows = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    threads = {(int(row["Size"]), int(row["Thread"])) for row in rows}
    assert threads == {(10, threading.get_native_id()), (20, other.native_id)}


def test_a_forked_child_records_its_own_id():
    source = """
        import os, warnings
        import numpy as np
        from allocator.heap import Heap
        from allocator.heap._heap import add_event, drain_journal, start_journal
        from allocator.heap.events import EVENT, Action

        def recorded_thread():
            add_event(heap, Action.ALLOCATE, 0, 0, 0)
            return np.frombuffer(drain_journal(heap), EVENT)["thread"].item()

        warnings.simplefilter("ignore", DeprecationWarning)
        heap = Heap(alignment=512, padding=0, small_threshold=0, always_defer=False, short_loop=1)
        start_journal(heap, 10, True)
        assert recorded_thread() == os.getpid()  # A main thread's id is its process's.
        if not os.fork():
            os._exit(recorded_thread() != os.getpid())
        assert os.wait()[1] == 0
        assert recorded_thread() == os.getpid()
    """
    run_python(source)
