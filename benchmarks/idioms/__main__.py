"""Times one round of each idiom that is named on the standard input, and prints the result.

The arguments are the set of idioms, such as "cupy", and the growth, or "peer" for the library's own
allocator. A result is the seconds for one call, and the bytes that were reserved afterwards, or
else the text of an error.
"""

import gc
import importlib
import json
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from benchmarks.cores import move_to_a_core


def time_round(library, idiom):
    def run():
        call = idiom.prepare()
        if idiom.repeats > 1:
            for _ in range(idiom.repeats // 10 + 1):
                call()
        library.synchronize()
        ready.wait()
        start = time.perf_counter()
        for _ in range(idiom.repeats):
            call()
        if idiom.repeats == 1:
            library.synchronize()
        return start, time.perf_counter(), library.reserved()

    ready = threading.Barrier(idiom.threads)
    if idiom.threads == 1:
        runs = [run()]
    else:
        with ThreadPoolExecutor(idiom.threads) as threads:
            runs = [each.result() for each in [threads.submit(run) for _ in range(idiom.threads)]]
    starts, ends, reserved = zip(*runs, strict=True)
    library.reset()
    return (max(ends) - min(starts)) / idiom.repeats / idiom.threads, max(reserved)


def forget_earlier_idioms():
    """Frequent trims keep the peak live bytes, which would give the next idiom a larger budget."""
    from allocator.runtime import current_runtime

    cache = current_runtime().cache()
    with cache.lock:
        cache.policy.forget()


def main(name, growth):
    library = importlib.import_module(f"benchmarks.idioms.in_{name}")
    if growth != "peer":
        library.install(growth)
    library.synchronize()
    gc.freeze()  # A full collection would otherwise walk every module that has been imported.
    previous_line = None
    for number, line in enumerate(sys.stdin):
        if growth != "peer" and line != previous_line:
            forget_earlier_idioms()
        previous_line = line
        move_to_a_core(number)
        gc.collect()
        try:
            result = time_round(library, library.IDIOMS[line.strip()])
        except Exception:
            result = traceback.format_exc()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
