"""A seeded soak test: threads, streams, graphs, tags, sharing and Ctrl-C under a tight limit.

Every block is filled with a byte of its own, which queued work checks before the block is dropped.
Memory overflows, and an idle timeout runs throughout. From a checkout:

    python -m tools.soak --backend host --operations 1000000
    python -m tools.soak --backend cuda --seconds 60 --growth virtual

The main thread is one of the workers, and a timer interrupts it while it is in the allocator. The
seed fixes each thread's random numbers, but not how the threads interleave.
"""

import argparse
import ctypes
import gc
import mmap
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cupy

import allocator
from tests.readers import Reader
from tests.rigs import CudaRig, HostRig, KiB, MiB

ROUNDS = 10
LIMIT_PER_THREAD = 12 * MiB
MOST_BLOCKS, MOST_GRAPHS, STREAMS = 200, 4, 3
FLAT = 16 * MiB
"""How much the process may grow after its first rounds, which warm Python's own heaps."""
M_MMAP_THRESHOLD = -3
INTERRUPT_PERIOD, IDLE_TIMEOUT = 0.002, 0.02  # seconds
INTERRUPTED = {"allocate", "free", "capture", "close_graph", "trim", "audit", "move"}
"""These operations leave a worker's own records right wherever they stop."""
UNINTERRUPTED = "simulator", "rigs.py"


class Block(NamedTuple):
    pointer: Any
    size: int
    value: int
    stream: Any
    is_tagged: bool = False
    """Such a block stays with its thread, since no other may use it while it moves."""


class Captured(NamedTuple):
    graph: Any
    output: Block


class Worker:
    """One thread's blocks and graphs. Each operation is a method, weighted in `WEIGHTS`."""

    def __init__(self, soak: "Soak", seed: str) -> None:
        self.soak, self.rig, self.pool = soak, soak.rig, soak.pool
        self.random = random.Random(seed)
        self.streams = [self.rig.current_stream()]
        self.streams += [self.rig.new_stream() for _ in range(STREAMS - 1)]
        self.blocks: list[Block] = []
        self.graphs: list[Captured] = []
        self.counts: Counter[str] = Counter()
        self.tag = seed

    def run(self, operations: float, deadline: float) -> Counter[str]:
        while self.counts["operations"] < operations and time.monotonic() < deadline:
            for name in self.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=100):
                self.counts["operations"] += 1
                try:
                    self.counts[name] += (
                        self.soak.interrupts.during(getattr(self, name)) is not False
                    )
                except KeyboardInterrupt:
                    self.counts["interrupted"] += 1
                except allocator.OutOfMemoryError:
                    self.counts["out of memory"] += 1
                    self.close_graph()
                    for _ in range(len(self.blocks) // 2):
                        self.free()
        while self.blocks:
            self.free()
        self.graphs.clear()
        return self.counts

    def allocate(self) -> None:
        if len(self.blocks) >= MOST_BLOCKS:
            self.free()
        largest = self.random.choices([4 * KiB, 256 * KiB, 6 * MiB], [80, 18, 2])[0]
        size = self.random.randint(1, largest)
        value = self.random.randrange(1, 250)
        is_tagged = self.random.random() < 0.1
        tag = allocator.tagged(self.tag) if is_tagged else nullcontext()
        with self.random.choice(self.streams) as stream, tag:
            pointer = self.rig.filled(self.pool, size, value)
        self.blocks.append(Block(pointer, size, value, stream, is_tagged))

    def free(self) -> bool:
        if block := self._take():
            self._expect(block, block.stream)
        return block is not None

    def lend(self) -> bool:
        """Drop a block that another stream has yet to read."""
        if block := self._take():
            other = self.random.choice(self.streams)
            other.wait_event(block.stream.record())
            self._expect(block, other)
            self.pool.record_stream(block.pointer, other)
        return block is not None

    def hand_over(self) -> bool:
        """Leave a block for any thread to free, and take one that was left."""
        if block := self._take():
            if not block.is_tagged:
                self.soak.left.append(block)
                block = self.soak.left.popleft()
            self.blocks.append(block)
        return block is not None

    def capture(self) -> bool:
        """The graph reads a block that is dropped straight away, and makes temporaries."""
        if len(self.graphs) >= MOST_GRAPHS:
            self.close_graph()
        if not (source := self._take()):
            return False
        steps = self.random.randint(1, 4)

        def body() -> Any:
            return self.rig.chain(self.pool, source.pointer, source.size, steps)

        with allocator.tagged(self.tag) if self.random.random() < 0.25 else nullcontext():
            if self.random.random() < 0.25:
                graph, result = self.rig.captured(body)
            else:
                with allocator.capture(self.random.choice(self.soak.pool_ids)) as graph:
                    result = body()
        output = source._replace(pointer=result, value=source.value + steps)
        graph.launch(output.stream)
        self.graphs.append(Captured(graph, output))
        return True

    def launch(self) -> bool:
        """What the last launch left must have survived every other graph since."""
        if self.graphs:
            graph, output = self.random.choice(self.graphs)
            self._expect(output, output.stream)
            graph.launch(output.stream)
        return bool(self.graphs)

    def close_graph(self) -> bool:
        if not self.graphs:
            return False
        output = self.graphs.pop(self.random.randrange(len(self.graphs))).output
        self._expect(output, output.stream)
        return True

    def replace_stream(self) -> None:
        self.streams[self.random.randrange(1, STREAMS)] = self.rig.new_stream()

    def stall(self) -> None:
        with self.random.choice(self.streams):
            self.rig.stall(1)

    def synchronize(self) -> None:
        self.random.choice(self.streams).synchronize()

    def trim(self) -> None:
        self.pool.trim()

    def move(self) -> bool:
        """Offload or restore this thread's tag, unless another thread has a capture open."""
        restore = partial(self.pool.restore, keep_host=self.random.random() < 0.5)
        try:
            self.random.choice([self.pool.offload, restore])(self.tag)
        except RuntimeError as error:
            if "during a capture" not in str(error):
                raise
            return False
        return True

    def share(self) -> bool:
        """Leave a few blocks to another process, which alone keeps them until the next come."""
        blocks = [block for _ in range(3) if (block := self._take())]
        arrays = [cupy.ndarray(block.size, "B", block.pointer) for block in blocks]
        self.soak.give_to_reader(allocator.share(arrays), [block.value for block in blocks])
        return bool(blocks)

    def pause(self) -> None:
        """Give the idle timeout a chance."""
        self.rig.current_stream().synchronize()
        time.sleep(2 * IDLE_TIMEOUT)

    def audit(self) -> None:
        self.pool.check()
        stats = self.pool.stats()
        parts = stats.allocated_bytes + stats.frozen_bytes + stats.pending_bytes + stats.free_bytes
        if not parts == stats.reserved_bytes <= stats.limit_bytes:
            raise AssertionError(f"the books do not balance:\n{stats}")

    def _take(self) -> Block | None:
        return self.blocks.pop(self.random.randrange(len(self.blocks))) if self.blocks else None

    def _expect(self, block: Block, stream: Any) -> None:
        with stream:
            self.rig.expect(block.pointer.ptr, block.size, block.value)


WEIGHTS = {
    "allocate": 4800,
    "free": 3600,
    "lend": 500,
    "hand_over": 500,
    "launch": 200,
    "synchronize": 200,
    "stall": 100,
    "capture": 40,
    "close_graph": 20,
    "replace_stream": 120,  # The first rounds fill the allocator's table of 1,024 streams.
    "move": 15,
    "share": 10,
    "trim": 5,
    "pause": 5,
    "audit": 2,
}


class Interrupts:
    """Raises KeyboardInterrupt from a real signal's handler, in the main thread's operations."""

    def __init__(self) -> None:
        self._armed = False
        signal.signal(signal.SIGALRM, self._handle)

    @contextmanager
    def ticking(self) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_REAL, INTERRUPT_PERIOD, INTERRUPT_PERIOD)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def during(self, operation: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return operation()
        try:
            self._armed = operation.__name__ in INTERRUPTED
            return operation()
        finally:
            self._armed = False

    def _handle(self, _: int, frame: Any) -> None:
        # The rigs and the simulator stand for compiled code, which a signal does not interrupt.
        if self._armed and not any(part in frame.f_code.co_filename for part in UNINTERRUPTED):
            self._armed = False
            raise KeyboardInterrupt


class Soak:
    def __init__(self, backend: str, growth: str, threads: int) -> None:
        self.rig = CudaRig() if backend == "cuda" else HostRig()
        limit = threads * LIMIT_PER_THREAD
        self.pool = self.rig.current_pool(
            growth=growth, limit=limit, overflow=limit // 4, idle_timeout=IDLE_TIMEOUT
        )
        self.pool_ids = [None, allocator.new_pool_id(), allocator.new_pool_id()]
        self.left: deque[Block] = deque()
        self.threads = threads
        self.interrupts = Interrupts()
        self._reader, self._reader_lock = Reader(self.rig), threading.Lock()
        self._shared_values: list[int] = []
        self.corrupt_in_reader = 0

    def give_to_reader(self, handle: allocator.SharedArray, values: list[int]) -> None:
        """Have the other process open these blocks, and check and drop those that it had."""
        with self._reader_lock:
            self._reader.open(handle)
            expected = [(value, value) for value in (*self._shared_values, *values)]
            self.corrupt_in_reader += self._reader.extremes() != expected
            self._reader.drop_first(len(self._shared_values))
            self._shared_values = values

    def round(self, seed: str, operations: float, seconds: float) -> Counter[str]:
        """Run until either is used up. Nothing is live afterwards."""
        deadline = time.monotonic() + seconds
        with self.rig.current_stream() as stream:
            self.left.append(Block(self.rig.filled(self.pool, KiB, 1), KiB, 1, stream))

        def work(number: int) -> Counter[str]:
            return Worker(self, f"{seed}/{number}").run(operations / self.threads, deadline)

        with self.interrupts.ticking(), ThreadPoolExecutor(self.threads) as threads:
            others = threads.map(work, range(1, self.threads))
            counts = sum(others, work(0))
        self.left.clear()
        self.give_to_reader(allocator.share([]), [])
        return counts

    def close(self) -> None:
        self._reader.exit()

    def leaked(self) -> int:
        """The bytes that are still reserved once everything has been dropped."""
        gc.collect()
        self.rig.synchronize()
        self.rig.eventually(lambda: not self.pool.stats().allocated_bytes)  # The reader lets go.
        self.pool.trim()
        self.pool.check()
        return int(self.pool.total_bytes() + self.pool.stats().host_bytes)


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["cuda", "host"], default="cuda")
    parser.add_argument("--growth", choices=["chunks", "virtual"], default="chunks")
    parser.add_argument("--threads", type=int, choices=range(1, 65), default=4, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--operations", type=float, default=float("inf"))
    length.add_argument("--seconds", type=float, default=float("inf"))
    options = parser.parse_args()

    # Otherwise glibc keeps the checks' large buffers in its arenas, which looks like growth.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * KiB)
    warnings.filterwarnings("ignore", "Device 0 is out of memory")
    soak = Soak(options.backend, options.growth, options.threads)
    counts, sizes = Counter[str](), []
    for number in range(1, ROUNDS + 1):
        seed = f"{options.seed}/{number}"
        counts += soak.round(seed, options.operations / ROUNDS, options.seconds / ROUNDS)
        leaked, corrupt = soak.leaked(), soak.rig.mismatches() + soak.corrupt_in_reader
        sizes.append(resident())
        print(
            f"round {number}: {counts['operations']:,} operations, {corrupt} corrupt, "
            f"{leaked} bytes leaked, {sizes[-1] / MiB:.1f} MiB resident",
            flush=True,
        )
        if leaked:
            sys.exit(f"failed: memory leaked\n{soak.pool.snapshot().why_kept()}")
        if corrupt:
            sys.exit("failed: blocks were corrupt")
    soak.close()
    print(", ".join(f"{name} {count:,}" for name, count in counts.most_common()))
    if (growth := sizes[-1] - max(sizes[:3])) > FLAT:
        sys.exit(f"failed: host memory grew by {growth / MiB:.1f} MiB")


if __name__ == "__main__":
    main()
