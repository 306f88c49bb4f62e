"""Keeps the launches of graphs safe from each other, and from changes to the memory under them.

A graph has fixed addresses. Those must have memory behind them whenever it runs, and nothing else
may use that memory meanwhile. Five parts see to that, and each has a note of its own below:

- The gate holds launches back while pages move, and has each graph check its memory afterwards.
- `LaunchOrder` keeps the launches of graphs that share a pool's scratch from overlapping.
- `OrderedLaunches` keeps a graph of an ordered pool from overwriting what another has yet to read.
- `EndFlag` tells the cache that a graph can run no more, so that its memory can be reused.
- `move_pages` and `remap` change the memory behind addresses.

The first three are compiled because launches pass through them, and so is `Graph.launch` itself
(`benchmarks/test_graphs.py`). A flag is raised by a thread of the driver's, which has no GIL. Pages
are moved without ever letting go of the GIL, which no Python function can promise.

In the lock order the gate comes first, then a pool's `LaunchOrder`, and then the cache's lock. The
GIL guards the gate's own variables, and the flags use only atomic operations.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

from allocator.heap._fast_path cimport Locator
from allocator.support._runtime cimport enter, leave

import functools
import os
import threading
import time
from collections import deque

from allocator.device.pages import DeviceFull
from allocator.support._runtime import interruptibly


# --- The gate -------------------------------------------------------------------------------------
#
# The gate guards every address between its unmapping and its mapping. It works as a readers-writer
# lock: any number of threads can be inside to launch, and one that moves pages closes it to all the
# others. A thread that is inside can enter again. Only this package's launches pass through it.
#
# Two kinds of page stay without memory after the gate has opened: discarded pages, and a pool's
# scratch that is lent, which means released until its next launch. Whoever takes their memory calls
# `note_change`. Before its next launch, each graph then calls `GraphRecord.prepare_launch` in
# `graphs/record.py`, which maps its scratch again, or raises if it uses a discarded page. Any other
# launch pays only for comparing two numbers. Offloaded pages have memory, so they need no check.
#
# There is one gate for the process, since a graph can use any allocator's memory.

cdef extern from *:
    """
    static __thread int allocator_gate_depth;
    """
    int depth "allocator_gate_depth"  # How many times this thread is inside.

cdef double POLL = 0.0005, FIRST_PATIENCE = 0.05  # Both are in seconds.

cdef int inside = 0  # How many threads are inside.
cdef bint is_closed = False
cdef long epoch = 0  # How many times `note_change` has been called.


cdef int enter_gate() except -1:
    global inside, depth
    if not depth:
        while is_closed:
            interruptibly(time.sleep, POLL)
        inside += 1
    depth += 1
    return 0


cdef void leave_gate() noexcept:
    global inside, depth
    depth -= 1
    inside -= not depth


cdef class Launchable:
    """The base of `GraphRecord`, which remembers whether the graph's memory needs a check."""

    cdef public long checked_at  # The epoch at which `prepare_launch` last returned True, or -1.
    cdef public OrderedLaunches ordered_launches  # This is None unless the pool is ordered.

    cpdef check_memory(self):
        """Call `prepare_launch` if there has been a `note_change` since it last returned True."""
        cdef long now = epoch
        if self.checked_at != now:
            self.checked_at = now if self.prepare_launch() else -1


cdef class Gate:
    """Holds back other threads' launches between `close` and `open`."""

    cpdef launch(self, Launchable capture, LaunchOrder order, stream, launch, argument):
        """Enter the gate, waiting while it is closed, check a graph, and call `launch(argument)`.

        That call launches the graph on `stream`. `capture` is the graph's `GraphRecord`, and
        `order` is its pool's `LaunchOrder`, or None.
        """
        enter_gate()
        try:
            if order is None:
                capture.check_memory()
                launch(argument)
            else:
                order.launch(capture, stream, launch, argument)
        finally:
            leave_gate()

    @property
    def is_entered(self):
        """Whether this thread is inside the gate."""
        return depth > 0

    def note_change(self):
        """Note that some pages that graphs may use no longer have memory behind them."""
        global epoch
        epoch += 1

    def close(self):
        """Return once no other thread is inside, and keep them all out until `open`.

        The caller counts as inside until then. Another thread that is inside may be waiting for one
        that is held back, so after each timeout the gate opens briefly, and the timeout doubles.
        """
        global is_closed
        cdef double patience = FIRST_PATIENCE
        while True:
            enter_gate()
            is_closed = True
            try:
                deadline = time.monotonic() + patience
                while inside > 1 and time.monotonic() < deadline:
                    interruptibly(time.sleep, POLL)
            except BaseException:
                self.open()
                raise
            if inside == 1:
                return
            self.open()
            interruptibly(time.sleep, 4 * POLL)
            patience *= 2

    def open(self):
        global is_closed
        is_closed = False
        leave_gate()


def gated(function):
    """Wrap a function so that each call runs inside the gate."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        enter_gate()
        try:
            return function(*args, **kwargs)
        finally:
            leave_gate()

    return wrapper


def _forget_other_threads():
    global inside, is_closed
    inside, is_closed = depth > 0, False


gate = Gate()
os.register_at_fork(after_in_child=_forget_other_threads)


cdef class GraphBase:
    """The compiled base of `allocator.Graph`, in `graphs/graph.py`, which sets these fields."""

    cdef public object _record, _order, _owned, _backend, _device
    cdef public bint _has_peers
    cdef public Locator _locator
    # The latest launch's stream, with its context if that is a default stream.
    cdef public tuple _last_launch

    def launch(self, stream=None):
        """Queue the graph on a stream, by default its device's current one. This does not block."""
        # No other thread runs between these two reads, so a `close` cannot leave this launch an
        # executable without its order.
        order, owned = self._order, self._owned
        if owned is None:
            raise self._error("be launched")
        if self._has_peers and self._backend.current_device() is not self._device:
            with self._device.made_current():  # Handle 0 means the current device's null stream.
                self.launch(stream)
            return
        if stream is None:
            stream = self._device.current_stream()
        last_stream, context = self._last_launch
        is_other_context = context is not None and context != self._locator.context()
        if stream is not last_stream or is_other_context:
            self._note_stream(stream, owned)
        (<Gate>gate).launch(self._record, order, stream, owned.launch, stream)


# --- The order of launches ------------------------------------------------------------------------
#
# The graphs of one pool share their scratch, so on the device each launch must follow the one
# before it. The pool's reentrant lock guards the scratch during a launch or a graphed call, and
# every field of its `LaunchOrder`.


@cython.binding(False)
def is_lasting(api, stream):
    """Say whether a stream object is sure to mean the same stream later, on any thread."""
    return stream.ptr == 0 or api.owns_handle(stream)


@cython.binding(False)
cdef class LaunchOrder:
    """Orders the launches of one pool on one device, whatever their streams.

    A launch on a new stream waits for an event from the last one. An event costs a third of a
    launch, so only the first launches after a change of stream record one. A change that finds none
    has to follow all the work on the last stream, and doubles how many launches will record.
    """

    cdef object _backend, _device, _wait_for_device, _acquire, _release
    cdef object _event  # It follows the pool's work so far, unless `_unrecorded` is set.
    cdef object _stream  # The last stream, or None if its object may come to mean another.
    cdef object __weakref__
    cdef Locator _locator
    cdef size_t _context  # The last context. Each context has a null stream of its own.
    cdef bint _launched  # The pool has been used, so there is work to follow.
    cdef bint _held  # A launch or a graphed call is using the scratch now.
    cdef bint _unrecorded  # The last launch recorded no event.
    cdef bint _event_is_lent  # A fence has `_event`, so the next record needs a new one.
    cdef long _launches_to_record, _left_to_record

    def __init__(self, backend, device, wait_for_device):
        self._backend, self._device, self._wait_for_device = backend, device, wait_for_device
        self._locator = backend.locator
        lock = threading.RLock()
        self._acquire, self._release = lock.acquire, lock.release
        self._event = backend.new_event()
        self._launches_to_record = 64

    cdef launch(self, Launchable capture, stream, launch, argument):
        """Launch a graph after the pool's earlier work, with signals deferred."""
        self._acquire()
        cdef bint entered = enter()
        try:
            self._launch(capture, stream, launch, argument)
        finally:
            leave(entered)

    cdef _launch(self, Launchable capture, stream, launch, argument):
        self._take_over(stream)
        try:
            capture.check_memory()
            if capture.ordered_launches is not None:
                capture.ordered_launches.before_launch()
            launch(argument)
        finally:
            if self._left_to_record > 0 or self._stream is None:
                self._left_to_record -= 1
                self.release(stream)
            else:
                self._held, self._unrecorded = False, True
                self._release()

    cpdef hold(self, stream):
        """Reserve the pool for this thread and stream, until `release`."""
        self.lock()
        self._take_over(stream)

    cpdef lock(self):
        """Keep other threads' launches out, and the scratch from being lent, until `unlock`."""
        if not self._acquire(False):
            interruptibly(self._acquire)  # The lock's holder may be running the user's code.

    def lock_if_unused(self):
        """Do as `lock` does, or return False if another thread has the lock or any is launching."""
        if not self._acquire(False):
            return False
        if self._held:
            self._release()
        return not self._held

    def unlock(self):
        self._release()

    cdef _take_over(self, stream):
        """Make the stream follow the pool's work, and mark the scratch as in use.

        The caller holds the lock, which is released if this fails.
        """
        cdef size_t context = self._locator.context() or self._context
        try:
            if stream is not self._stream or self._held or context != self._context:
                self._follow(stream, context)
        except BaseException:
            self._release()
            raise
        self._held = True

    cpdef release(self, stream):
        """End a `hold`, and record the end of the pool's work on the stream."""
        try:
            self._held = False
            self.record(stream)
        finally:
            self._release()

    cpdef record(self, stream):
        """Record the event that marks the end of the pool's work, on a stream that follows it."""
        event = self._backend.new_event() if self._event_is_lent else self._event
        self._event, self._event_is_lent = stream.record(event), False
        self._unrecorded = False

    def fences(self):
        """Return fences that follow all the pool's work up to the last `release` or `record`."""
        self._event_is_lent = True
        return [] if self._event is None else [self._device.as_fence(self._event)]

    cdef _follow(self, stream, size_t context):
        """Make a stream that may differ from the last one wait for the pool's work."""
        if self._held:
            raise RuntimeError(
                "a graph cannot run inside an eager call of a graphed function in the same pool, "
                "whose scratch it would overwrite. Give one of them another pool_id."
            )
        if self._launched:
            late = self._unrecorded
            if not late or self._record_late(context):
                stream.wait_event(self._event)
            if late:
                self._launches_to_record *= 2
            self._left_to_record, self._unrecorded = self._launches_to_record, False
        self._stream = stream if is_lasting(self._backend.captures, stream) else None
        if context != self._context and stream.ptr == 0:
            self._device.note_use(stream)
        self._launched, self._context = True, context

    cdef bint _record_late(self, size_t context) except -1:
        """Record on the last stream the event that the last launch left out.

        If that stream is out of reach, wait for the device instead and return False.
        """
        device, last = self._device, self._stream
        elsewhere = last.ptr == 0 and self._context and context != self._context
        stream_id = None if elsewhere else device.stream_id(last)
        if stream_id is None or device.fence(last, stream_id) is None:
            if not self._wait_for_device():
                raise DeviceFull
            return False
        self.record(last)
        return True


# --- The launches of an ordered pool --------------------------------------------------------------
#
# `graphs/handovers.py` describes a handover, which is what the sets here hold. The pool's
# `LaunchOrder` is locked during a launch. The usual one runs no Python between its check and its
# count, so a thread that clears `is_settled` knows of every launch that got past it.
#
# The check takes longer the more handovers are unread, as many are between the forward and the
# backward pass of a deep model. So the log keeps a 64-bit hash of that set, and a graph skips the
# check if the hash is the one that it passed with last time.


cdef inline uint64_t scrambled(uint64_t word) noexcept:
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ULL
    word = (word ^ word >> 27) * 0x94D049BB133111EBULL
    return word ^ word >> 31


cdef class LaunchLog:
    """What the launches in one ordered pool have left."""

    cdef readonly long launches  # How many there have been.
    cdef readonly set unread  # The handovers that have been written, and must stay intact.
    cdef public bint is_settled  # Every page is where it must be for a launch.
    cdef uint64_t hash  # Each handover that joins or leaves `unread` flips the same bits of this.

    def __init__(self):
        self.unread, self.is_settled, self.hash = set(), True, 1


cdef class OrderedLaunches:
    """Checks and counts the launches of one graph in an ordered pool."""

    cdef readonly long launched_at  # The number of its last launch in the log, or 0.
    cdef public bint may_share  # Arrays may be waiting for its first launch, to be shared.
    cdef readonly set reads, writes  # The handovers that a launch uses up, and those that it makes.
    cdef readonly set spares  # The handovers that it is known not to overwrite.
    cdef LaunchLog log
    cdef object prepare
    cdef uint64_t safe_hash

    def __init__(self, LaunchLog log not None, prepare):
        """`prepare(self)` is called for a launch that may be unsafe, and counts it or raises."""
        self.log, self.prepare = log, prepare
        self.reads, self.writes, self.spares = set(), set(), set()

    cdef before_launch(self):
        cdef LaunchLog log = self.log
        if log.is_settled and not self.may_share and self.is_safe():
            self.safe_hash = log.hash
            self.count_launch()
            return
        try:
            self.prepare(self)
        finally:  # That may have changed any of the sets, so no earlier hash may come again.
            log.hash = scrambled(log.hash + 1)

    cdef bint is_safe(self) except -1:
        if self.safe_hash == self.log.hash:
            return True
        return self.reads <= self.log.unread and self.log.unread <= self.spares

    cpdef count_launch(self):
        cdef LaunchLog log = self.log
        if self.reads:
            for handover in self.reads:
                log.unread.discard(handover)
                log.hash ^= scrambled(<uintptr_t><void*>handover)
        if self.writes:
            for handover in self.writes:
                if handover not in log.unread:
                    log.unread.add(handover)
                    log.hash ^= scrambled(<uintptr_t><void*>handover)
        log.launches += 1
        self.launched_at, self.may_share = log.launches, False


# --- End flags ------------------------------------------------------------------------------------
#
# The driver reports the end of a graph on a thread of its own, where neither Python nor CUDA may
# run. So a flag is plain C data, and raising it pushes it onto a lock-free stack. The cache's poll
# takes the whole stack, and never has to look at the graphs that are still alive.

cdef extern from * nogil:
    """
    #define atomic_add(counter, n) __atomic_add_fetch(counter, n, __ATOMIC_SEQ_CST)
    #define atomic_swap(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
    #define atomic_replace(place, old, value) \\
        __atomic_compare_exchange_n(place, old, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
    """
    long atomic_add(long*, long)
    void* atomic_swap(void**, void*)
    bint atomic_replace(void**, void**, void*)

cdef struct Flag:
    long owners  # A count of references, from the `EndFlag`, the driver and the stack.
    long ended  # How many times the flag was raised. Only the first time pushes it.
    long label  # The number by which `take_raised` reports the flag.
    void* next_raised

cdef void* raised = NULL  # A stack of the flags that `take_raised` has yet to report.


cdef void raise_flag(Flag* flag) noexcept nogil:
    if atomic_add(&flag.ended, 1) == 1:
        atomic_add(&flag.owners, 1)
        while not atomic_replace(&raised, &flag.next_raised, flag):
            pass


cdef void disown(Flag* flag) noexcept nogil:
    if not atomic_add(&flag.owners, -1):
        free(flag)


cdef void on_destroyed(void* flag) noexcept nogil:
    raise_flag(<Flag*>flag)
    disown(<Flag*>flag)


def take_raised(dict news):
    """Add to `news` the label of each flag raised since the last call, under a key of its own.

    Returns whether `news` now holds anything.
    """
    cdef Flag* flag = <Flag*>atomic_swap(&raised, NULL)
    cdef Flag* taken
    while flag:
        taken, flag = flag, <Flag*>flag.next_raised
        label = taken.label
        disown(taken)
        news[object()] = label
    return bool(news)


cdef class RaisedFlags:
    """Is true while `take_raised` has a flag to report."""

    def __bool__(self):
        return raised != NULL


cdef class EndFlag:
    """A flag that is raised, by Python or by the driver, once a graph can run no more."""

    cdef Flag* flag

    def __cinit__(self):
        self.flag = <Flag*>calloc(1, sizeof(Flag))
        if not self.flag:
            raise MemoryError
        self.flag.owners = 1

    def __dealloc__(self):
        if self.flag:
            disown(self.flag)

    @property
    def is_set(self):
        return atomic_add(&self.flag.ended, 0) > 0

    def set_label(self, long label):
        self.flag.label = label

    def set(self):
        raise_flag(self.flag)

    def callback(self):
        """Return the addresses of a C function that raises the flag, and of its argument.

        The function must be called at most once, since it gives up a reference to the flag.
        """
        atomic_add(&self.flag.owners, 1)
        return <uintptr_t>on_destroyed, <uintptr_t>self.flag


# --- Remapping ------------------------------------------------------------------------------------
#
# These functions change the memory behind addresses. A backing is the driver's handle for a page's
# physical memory. In `move_pages`, holding the GIL throughout is what keeps other threads off the
# addresses, so none of them may run Python code of its own. `cuda/_page_mover.pxi` says more.
# `Ranges.exchange` does give `remap` Python functions, but only for addresses that no kernel uses.


def remap(map_pages, unmap, addresses, size, old, new):
    """Map the backing `new` in place of `old` at all of the addresses, or at none of them.

    Either backing may be None, which means that the addresses are unmapped.
    """
    cdef list done = []
    try:
        for address in addresses:
            remap_one(map_pages, unmap, address, size, old, new)
            done.append(address)
    except BaseException:
        for address in done:
            remap_one(map_pages, unmap, address, size, new, old)
        raise


cdef remap_one(map_pages, unmap, address, size, old, new):
    if old is not None:
        unmap(address, size)
    try:
        if new is not None:
            map_pages(address, [(new, size)])
    except BaseException:
        if old is not None:
            map_pages(address, [(old, size)])
        raise


def call_once_paused(function, mover, double patience):
    """Call a function straight after other threads have paused, or return what kept them busy."""
    obstacle = mover.pause_others(patience)
    if obstacle is None:
        function()
    return obstacle


def move_pages(mover, double patience, window, list batches, list moved, *, bint is_to_host):
    """Copy pages to new backings and remap them, or return what kept other threads from pausing.

    A page keeps its old backing unless its copy has ended, so an error loses no data. Mapping host
    memory is slow, so in either direction it is the device's memory that is mapped in the window.

    Args:
        patience: How many seconds to wait for other threads to pause.
        window: Reserved addresses, with room for all the pages.
        batches: Lists of moves. A move is (addresses, size, old backing, new backing).
        moved: A list to which each move is added once it is done, in order.
    """
    obstacle = mover.pause_others(patience)
    if obstacle is None and is_to_host:
        move_to_host(mover, window, [each for batch in batches for each in batch], moved)
    elif obstacle is None:
        move_to_device(mover, window, batches, moved)
    return obstacle


cdef move_to_host(mover, window, list moves, list moved):
    """Put the host's backings at the pages' addresses, and fill each as the next is being mapped.

    Unmapping is slow during a copy to the host, so all of it comes before the copies or after them.
    """
    cdef list sources = [], undo = []
    for _, size, _, _ in moves:
        sources.append((window, size))
        window += size
    if moves:
        mover.map(sources[0][0], [(old, size) for _, size, old, _ in moves])
    try:
        for addresses, size, old, _ in moves:
            remap(mover.map, mover.unmap, addresses, size, old, None)
            undo.append((addresses, size, None, old))
        for (addresses, size, _, new), (source, _) in zip(moves, sources):
            remap(mover.map, mover.unmap, addresses, size, None, new)
            undo.append((addresses, size, new, None))
            mover.start_copies([(addresses[0], source, size)])
        mover.finish_copies()
        moved += moves
    except BaseException:
        try:
            mover.finish_copies()
        finally:
            for each in reversed(undo):
                remap(mover.map, mover.unmap, *each)
        raise
    finally:
        for place in sources:
            mover.unmap(*place)


cdef move_to_device(mover, window, list batches, list moved):
    """Fill the device's backings in the window, and then put them at the pages' addresses.

    Each turn of the loop waits for the previous batch's copies, starts this batch's, and remaps the
    previous batch while they run. An empty batch at the end gives the last one its turn.
    """
    in_window, previous = deque(), []
    try:
        for batch in [*batches, []]:
            if batch:
                mover.map(window, [(new, size) for _, size, _, new in batch])
            spans = []
            for addresses, size, _, _ in batch:
                in_window.append((window, size))
                spans.append((window, addresses[0], size))
                window += size
            mover.finish_copies()
            mover.start_copies(spans)
            for each in previous:
                mover.unmap(*in_window[0])
                in_window.popleft()
                remap(mover.map, mover.unmap, *each)
                moved.append(each)
            previous = batch
    finally:
        try:
            mover.finish_copies()
        finally:
            for place in in_window:
                mover.unmap(*place)
