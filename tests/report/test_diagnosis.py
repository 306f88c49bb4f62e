"""Whole jobs under `allocator run`: the report's first sentence names the real cause."""

import random
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import allocator
from tests.commands import ROOT, invoke, spawn, text_of, write_log
from tests.rigs import MiB

PRELUDE = "import cupy, functools, types; new = lambda n: cupy.ndarray(int(n * 2**20), 'b')"


@pytest.fixture
def run(cp, tmp_path):
    """Returns the diagnosis on stderr, which the page must have too. Line 1 is the prelude."""

    def run(source, status=1):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source))
        flags = "--backend=host", "--limit=600MiB", "--report", tmp_path / "r.html"
        done = spawn("run", *flags, tmp_path / "job.py")
        assert done.returncode == status, done.stderr
        lines = done.stderr.partition("allocator: device 0")[2].splitlines()[1:-1]
        page = text_of(tmp_path / "r.html")
        assert [line for line in lines if line.replace("`", "") not in page] == []
        return lines

    return run


ENDLESS = {
    "views": (
        """
        def main(crops):
            while True:
                image = cupy.ndarray((2048, 2048), "f")
                crops.append(image[:64, :64])
        main([])
        """,
        [
            "views keep their whole arrays",
            "`crops` in main() holds 576 MiB",
            "576 KiB",
            "copy()",
        ],
    ),
    "views in records": (
        """
        state = types.SimpleNamespace(rows={})
        for i in range(999):
            state.rows[i] = {"first": cupy.ndarray((500, 8192), "f")[0].reshape(2, -1).T}
        """,
        ["views keep", "`state.rows`", ".copy()"],
    ),
    "growth beside a constant": (
        """
        table, states = new(500), []
        while True:
            temporary = cupy.ndarray(30 << 20, "b")
            states.append(cupy.ndarray(3 << 20, "b"))
        """,
        ["job.py:5 in <module> grows by 3.00 MiB a step", "`states`"],
    ),
    "growth by two arrays a step": (
        """
        table, states = new(500), []
        while True:
            new(9)
            states.append((cupy.ndarray(1 << 20, "b"), cupy.ndarray(1 << 20, "b")))
        """,
        ["job.py:5 in <module> grows by 2.00 MiB a step"],
    ),
    "growth by replacement": (
        """
        table, history = new(400), new(1)
        while True:
            history = cupy.ndarray(history.size + (2 << 20), "b")
        """,
        ["job.py:4 in <module> grows by 2.00 MiB a step", "`history`"],
    ),
    "growth through a helper, beside a cache and a view": (
        """
        weights, log = new(100), []
        (table := functools.lru_cache(1)(new))(150)
        header = cupy.ndarray(130 << 20, "b")[:8]
        while True:
            temporary = new(40)
            log.append(new(2))
        """,
        ["job.py:7 in <module>, grows by 2.00 MiB a step", "kept by `log`"],
    ),
    "growth with retries": (
        """
        out = []
        while True:
            for attempt in range(3):
                try:
                    out.append(new(30))
                    break
                except MemoryError:
                    assert attempt < 2
        """,
        ["grows by 30.0 MiB a step", "kept by `out`"],
    ),
    "growing temporaries": (
        """
        for n in range(1, 999):
            pair = None
            pair = new(3 * n), new(3 * n)
        """,
        ["its steps keep needing more"],
    ),
    "lru_cache": (
        """
        kernel = functools.lru_cache(None)(new)
        for n in range(10, 999):
            kernel(n)
        """,
        ["the cache of `kernel`: bound the cache"],
    ),
    "a cache in a class": (
        """
        class Loader:
            _cache = {}
        for n in range(999):
            Loader._cache[n, n] = new(20)
        """,
        ["held by `Loader._cache`: bound the cache"],
    ),
    "tracebacks": (
        """
        def attempt():
            big = new(25)
            raise ValueError
        errors = []
        while True:
            try:
                attempt()
            except ValueError as error:
                errors.append(error)
        """,
        ["arrays is held by `big` in attempt(), a dead frame in the traceback of `errors[…]`"],
    ),
    "a notebook": (
        """
        Out = _oh = {}
        for n in range(999):
            _ = Out[n] = globals()[f"_{n}"] = new(50)
        """,
        ["600 MiB in 12 arrays is held by the session's output history", "%reset -f out"],
    ),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_job_that_no_setting_would_save(run, name):
    source, expected = ENDLESS[name]
    first, *rest = run(source)
    assert [text for text in expected if text not in first] == [], first
    assert "still growing" in rest[-1]
    assert not [line for line in (first, *rest) if '="' in line]


SPIKE = """
    weights = new(200)
    for step in range(100):
        n = 250 if step == 70 else 60 + step % 7
        pair = None
        pair = new(n), new(n)
"""


def test_the_advice_for_a_spike_lets_the_job_finish(run, tmp_path):
    first = run(SPIKE)[0]
    assert "a spike to at least 700 MiB, from a usual 332 MiB" in first
    assert "15 to 50 times more slowly" in first
    budget = first.split('overflow="')[1].split('"')[0]
    flags = "--backend=host", "--limit=600MiB", f"--overflow={budget}"
    assert spawn("run", *flags, tmp_path / "job.py").returncode == 0


@pytest.mark.parametrize(("size", "cause"), [(45, "a spike to"), (2**20, "can never fit")])
def test_one_large_batch_through_many_layers(run, size, cause):
    source = f"""
        weights = new(200)
        for size in [10] * 40 + [{size}]:
            activations = []
            for layer in range(12):
                activations.append(new(size))
    """
    assert cause in run(source)[0]


@pytest.mark.parametrize("set_up", [1, 30, 90])
def test_a_first_batch_after_a_set_up_is_the_working_set(run, set_up):
    source = f"""
        for _ in range(50):
            cupy.ndarray({set_up} << 20, "b")
        for batch in range(10):
            images, masks, labels = new(250), new(250), new(250)
    """
    first = run(source)[0]
    assert "its working set does not fit" in first
    assert "smaller batches" in first
    assert "overflow" not in first


def test_a_job_that_only_fragments_is_given_the_setting_that_lets_it_finish(run, tmp_path):
    source = """
        import allocator
        allocator.install(release="on_demand")
        new(300)
        table, batch = new(10), new(350)
    """
    first = run(source)[0]
    assert 'could not be used: try `release="adaptive"`' in first
    flags = "--backend=host", "--limit=600MiB", "--release=adaptive"
    assert spawn("run", *flags, tmp_path / "job.py").returncode == 0


def test_the_function_of_a_library_is_named_under_the_users_line(run):
    source = r"""
        library = "def label(): return _scan()\ndef _scan(): return cupy.ndarray(400 << 20, 'b')"
        exec(compile(library, "/lib/site-packages/imaging/measure.py", "exec"))
        first = label()
        second = label()
    """
    said = "\n".join(run(source))
    assert "job.py:5 in <module>, inside …/imaging/measure.py:2 in _scan." in said
    assert "Under that line, …/imaging/measure.py:2 in _scan allocated 400 MiB." in said


def test_a_job_that_only_makes_its_data_is_no_leak(run):
    assert run("\ntiles = [new(4) for _ in range(64)]", status=0)[0].startswith("At its peak")


def test_a_model_that_is_built_first_is_no_leak(run):
    first = run("\nlayers = [new(10) for _ in range(50)]\ncupy.ndarray(200 << 20, 'b')")[0]
    assert "700 MiB was needed at once" in first
    assert "starting with `layers`" in first


LIBRARY = """
    def in_torch(path, source):
        exec(compile(source, f"/lib/site-packages/torch/{path}.py", "exec"), globals())
"""


@pytest.mark.parametrize(
    ("path", "cause"),
    [("optim/adam", "the optimizer's first step did not"), ("autograd/graph", "first backward")],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_the_layers_of_a_first_training_step_are_no_leak(run, path, cause, is_first):
    source = f"""
    in_torch("{path}", "def step(): state.extend(cupy.ndarray(8 << 20, 'b') for _ in range(n))")
    weights, state, n = new(300), [], {99 if is_first else 1}
    while True:
        new(3)
        step()
    """
    first = run(LIBRARY + source)[0]
    assert (cause if is_first else "grows by 8.00 MiB a step") in first


NETWORK = """
    import ctypes
    in_torch("nn/network", "def network(layers):\\n x = [cupy.ndarray(1 << 20, 'b')]\\n"
             " for _ in range(layers): x.append(cupy.ndarray(8 << 20, 'b'))\\n return x")
    weights = new(100)
"""


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ("network(100)", "its working set does not fit"),
        ("network(2); new(1); network(100)", "its working set does not fit"),
        ("while True: ctypes.pythonapi.Py_IncRef(ctypes.py_object(network(2)))", "grows by"),
    ],
)
def test_the_layers_of_one_call_are_not_the_steps_of_a_loop(run, work, cause):
    assert cause in run(LIBRARY + NETWORK + textwrap.indent(work.replace("; ", "\n"), "    "))[0]


def test_a_leak_in_a_librarys_own_loop_is_growth(run):
    source = r"""
        library = "def fit(log):\n cupy.ndarray(9)\n while True: log.append(cupy.ndarray(1 << 20))"
        exec(compile(library, "/lib/site-packages/trainer.py", "exec"))
        log = []
        fit(log)
    """
    assert "job.py:5 in <module> grows by 8.00 MiB a step" in run(source)[0]


def test_a_backward_pass_is_blamed_on_the_line_that_waits_for_it(run):
    source = """
    import _thread, gc, sys, time; gc.disable()
    sys.modules["torch"], kept = types.ModuleType("torch"), []
    work = kept.extend, (map(cupy.get_default_memory_pool().malloc, [50 << 20] * 2),)
    in_torch("autograd/graph", "def backward(loss):\\n _thread.start_new_thread(*work)\\n"
             " while len(kept) < 2: time.sleep(0.01)")
    backward(new(7))
    assert cupy.get_default_memory_pool().used_bytes() == 100 << 20, "a frame was kept"
    """
    said = "\n".join(run(LIBRARY + source, status=0))
    assert "job.py:10 in <module> held the most: 100 MiB" in said


@pytest.mark.parametrize(
    ("is_hidden", "between", "remedy"),
    [
        (True, "new(1)", "use `.item()`, `.detach()` or `torch.no_grad()`."),
        (True, "pass", "`torch.no_grad()` or activation checkpointing."),
        (False, "pass", "or move it to the host."),
    ],
)
def test_what_a_module_makes_and_no_variable_holds(run, is_hidden, between, remedy):
    keep = "ctypes.pythonapi.Py_IncRef(ctypes.py_object(" if is_hidden else "kept.append(("
    source = f"""
    import ctypes
    in_torch("nn/linear", "def forward(): return cupy.ndarray(8 << 20, 'b')")
    weights, kept = new(100), []
    while True:
        {keep}forward())); {between}
    """
    first = run(LIBRARY + source)[0]
    assert "grows by 8.00 MiB a step" in first
    assert first.endswith(remedy)


@pytest.mark.parametrize(("backward", "is_leak"), [("activations.pop()", False), ("pass", True)])
def test_what_a_later_pass_uses_up_is_no_leak(run, backward, is_leak):
    source = f"""
        activations = [cupy.ndarray(20 << 20, "b") for layer in range(21) if new(1).size]
        activations.pop()
        for layer in range(12):
            new(1)
            {backward}
        del activations
    """
    assert ("grows by 20.0 MiB" in run(source, status=0)[0]) == is_leak


@pytest.mark.parametrize(("sizes", "need"), [([55], 605), ([130, 110, 95, 85, 20], 680)])
def test_one_long_pass_has_no_steps_however_often_it_is_tried(run, sizes, need):
    lines = "".join(f"; a{n} = cupy.ndarray(size << 20, 'b')" for n in range(3))
    layers = "\n        ".join(f"pass{lines.replace('; a', f'; a{n}')}" for n in range(4))
    source = f"""
    def attempt(size):
        {layers}
    for size in {sizes}:
        try:
            attempt(size)
        except MemoryError:
            pass
        cupy.get_default_memory_pool().free_all_blocks()
    """
    assert f"{need} MiB was needed at once" in run(source, status=0)[0]


@pytest.mark.parametrize("shares", [False, True])
def test_graphs_that_share_no_pool_explain_a_high_peak(run, shares):
    source = f"""
    import allocator
    graphs, pool_id = [], allocator.new_pool_id()
    for _ in range(5):
        with allocator.capture({"pool_id" if shares else "allocator.new_pool_id()"}) as graph:
            new(80)
        graphs.append(graph)
    """
    first, *rest = run(source, status=0)
    assert ("because graphs had frozen 400 MiB" in first) != shares
    assert not [line for line in rest if '="' in line]


def test_the_peak_is_the_real_one(run):
    source = """
        for n in (100, 60, 126, 90, 126):
            blocks = [new(n) for _ in range(4)]
            del blocks
    """
    first, second, *_ = run(source, status=0)
    assert first.startswith("At its peak, 564 MiB was reserved for 504 MiB")
    assert second.startswith("At the peak of live memory, 564 MiB was reserved: 504 MiB live")


def test_a_job_that_caught_the_error_is_shown_at_the_failure(run):
    source = """
        def attempt():
            kept = new(500)
            new(200)
        try:
            attempt()
        except MemoryError:
            pass
    """
    text = "\n".join(run(source, status=0))
    assert "500 MiB in 1 array is held by `kept` in attempt()" in text
    assert text.startswith("The job caught an error and went on")


@pytest.mark.parametrize(
    ("waiting", "status"),
    [
        ("time.sleep(60)", -signal.SIGTERM),
        ("libc.pthread_mutex_lock(never), libc.pthread_mutex_lock(never)", -signal.SIGTERM),
        ("signal.signal(15, lambda *_: sys.exit(5)); time.sleep(60)", 5),
    ],
    ids=["in Python", "in a call that never returns", "with its own handler"],
)
def test_sigterm_leaves_the_report_and_the_status(cp, tmp_path, waiting, status):
    (tmp_path / "job.py").write_text(
        f"{PRELUDE}\nimport ctypes, multiprocessing, signal, sys, time\n"
        "libc, never = ctypes.CDLL(None), ctypes.create_string_buffer(64)\n"
        "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=[60])\n"
        "kept = new(7); child.start(); time.sleep(0.1); child.terminate(); child.join()\n"
        f"print(child.exitcode, flush=True); {waiting}\n"
    )
    files = {name: tmp_path / f"out.{name}" for name in ("report", "snapshot", "trace")}
    flags = [f"--{name}={path}" for name, path in files.items()]
    command = [sys.executable, "-m", "allocator", "run", "--backend=host", *flags]
    with subprocess.Popen([*command, tmp_path / "job.py"], cwd=ROOT, stdout=-1, text=True) as job:
        assert job.stdout.readline() == "-15\n"
        time.sleep(0.2)
        job.terminate()
        assert job.wait(30) == status
    assert "7.00 MiB in 1 array is held by kept" in text_of(files["report"])
    assert allocator.load_snapshot(files["snapshot"]).stats.requested_bytes == 7 * MiB
    assert str(7 * MiB) in files["trace"].read_text()


def report_of(tmp_path, steps, *flags):
    log = write_log(tmp_path / "log.csv", *steps)
    return invoke("report", log, "-o", tmp_path / "r.html", *flags).stdout


def test_a_whole_trace_does_show_what_would_finish(tmp_path):
    text = report_of(tmp_path, [(n, 4 * MiB) for n in range(40)], "--limit=100MiB")
    assert "live memory grows by 4.00 MiB a step" in text.splitlines()[0]
    assert 'A replay finishes with `limit="16' in text


@pytest.mark.parametrize("seed", range(20))
def test_sizes_that_only_vary_are_not_called_growth(tmp_path, seed):
    chance, steps = random.Random(seed), []
    for step in range(200):
        steps += [(step, chance.randint(1, 50) * MiB), *([step - 3] if step >= 3 else [])]
    assert "grows by" not in report_of(tmp_path, steps)
