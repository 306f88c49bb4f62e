"""PyTorch itself, on a GPU. Its allocator is set once, so each test has a process of its own."""

import importlib.util
import json
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.commands import ROOT, spawn
from tests.rigs import run_python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]

PRELUDE = """
import gc, sys
import cupy as cp, pytest, torch
import allocator

MiB = 1 << 20
pool = allocator.install(growth=sys.argv[1], limit="1GiB")
assert allocator.install_torch() is pool is allocator.install_torch(pool)

def full(value, size=4 * MiB):
    return torch.full((size // 4,), float(value), device="cuda")

def stall():
    torch.cuda._sleep(400_000_000)

# Loading a kernel waits for the device, which would hide a race.
torch.cuda._sleep(1), (full(1) * 2 + 1).clone()
torch.cuda.synchronize()
"""


@pytest.fixture
def run(growth):
    return lambda source: run_python(PRELUDE + textwrap.dedent(source), growth).split()


def test_what_one_library_frees_the_other_uses(run):
    source = """
        for _ in range(2):
            array = cp.ones(800 * MiB, "b")
            del array
            tensor = full(2, 800 * MiB)
            print(int(tensor[-1]), pool.stats().requested_bytes // MiB)
            del tensor
        torch.cuda.empty_cache()
        print(pool.total_bytes())
    """
    assert run(source) == ["2", "800", "2", "800", "0"]


def test_running_out_of_memory_raises_on_any_thread(run):
    source = """
        kept = full(3, 600 * MiB)
        with pytest.raises(torch.OutOfMemoryError, match="(?s)CUDA out of memory.*Try"):
            full(0, 600 * MiB)
        x = torch.ones(1, device="cuda", requires_grad=True)
        with pytest.raises(torch.OutOfMemoryError):
            x.expand(200 * MiB)[:1].sum().backward()
        pool.check()
        print(int(kept.min()), int(full(4).max()))
    """
    assert run(source) == ["3", "4"]


def test_a_real_device_refusal_raises_too(run):
    source = """
        kept = full(3)
        taken = cp.cuda.Memory(cp.cuda.Device().mem_info[0] - 256 * MiB)
        with pytest.raises(torch.OutOfMemoryError, match="(?s)CUDA out of memory.*Try"):
            full(0, 600 * MiB)
        del taken
        pool.check()
        print(int(kept.min()), int(full(4, 600 * MiB).max()))
    """
    assert run(source) == ["3", "4"]


@pytest.mark.parametrize("stream", ["torch.cuda.Stream()", "external()"])
def test_record_stream(run, stream):
    source = f"""
        def external():
            global owner
            owner = cp.cuda.Stream(non_blocking=True)
            return torch.cuda.ExternalStream(owner.ptr)

        other, x, seen = {stream}, full(1), full(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            stall()
            seen.copy_(x)
        x.record_stream(other)
        del x
        print(pool.stats().pending_bytes // MiB)
        bystander = full(7)
        torch.cuda.synchronize()
        print(int(seen.max()))
    """
    assert run(source) == ["4", "1"]


def test_a_graph_freezes_what_it_uses_until_it_is_gone(run):
    source = """
        x, graph = full(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2 + 1
        del x
        torch.cuda.empty_cache()
        bystanders = [full(7) for _ in range(8)] + [cp.full(MiB, 7, "f") for _ in range(8)]
        graph.replay()
        print(int(y.min()), int(y.max()), all(bool((each == 7).all()) for each in bystanders))
        print(pool.stats().frozen_bytes >= 8 * MiB)
        torch.cuda.synchronize()
        del graph
        pool.trim()
        print(pool.stats().frozen_bytes)
    """
    assert run(source) == ["3", "3", "True", "True", "0"]


def test_graphed_callables_train_as_eager_ones_do(run):
    source = """
        import copy, warnings
        warnings.simplefilter("ignore", UserWarning)
        eager = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()).cuda()
        batch = torch.randn(64, 256, device="cuda")
        fast = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (batch.clone(),))
        torch.cuda.empty_cache()
        bystanders = [full(7, size) for size in [256 * 256, 4 * 256 * 256] * 32]
        for model in (eager, fast):
            model(batch).square().sum().backward()
        print(torch.allclose(eager[0].weight.grad, fast[0].weight.grad, atol=1e-4))
        print(all(bool((each == 7).all()) for each in bystanders))
    """
    assert run(source) == ["True", "True"]


def test_a_failed_capture_leaks_nothing(run):
    source = """
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            with pytest.raises(RuntimeError):
                full(1).sum().item()
            with pytest.raises(RuntimeError):
                graph.capture_end()
        gc.collect()
        pool.trim()
        pool.check()
        print(pool.stats().frozen_bytes, pool.stats().pending_bytes)
    """
    assert run(source) == ["0", "0"]


def test_dlpack_keeps_memory_alive_both_ways(run):
    source = """
        tensor = torch.from_dlpack(cp.full(MiB, 1, "f")[8:])
        array = cp.from_dlpack(full(2)[8:])
        pool.trim()
        bystanders = [full(7) for _ in range(8)]
        print(int(tensor.max()), int(array.max()))
        del tensor, array, bystanders
        print(pool.used_bytes())
    """
    assert run(source) == ["1", "2", "0"]


JOBS = {
    "optimizer": (
        "model = layers(20); optimizer = torch.optim.Adam(model.parameters())",
        "model(new(8)).sum().backward(); optimizer.step()",
        ["the optimizer's first step did not fit"],
    ),
    "backward": (
        "model = layers(40)",
        "model(new(8)).sum().backward()",
        ["the first backward pass did not fit", "MiB at job.py:5 in <module>"],
    ),
    "autograd": (
        "model, total = layers(2), 0",
        "total = total + model(new(1024)).square().sum()",
        ["grows by", "torch.no_grad()"],
    ),
    "views": (
        "firsts = []",
        "firsts.append(new(4096)[0])",
        ["`firsts` holds", "give it a `.clone()` of each view"],
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_diagnosis_of_a_training_job(tmp_path, name):
    start, step, expected = JOBS[name]
    (tmp_path / "job.py").write_text(
        "import torch; torch.set_default_device('cuda')\n"
        "new = lambda rows: torch.ones(rows, 2048); from torch.nn import Linear, Sequential\n"
        f"layers = lambda n: Sequential(*(Linear(2048, 2048) for _ in range(n))); {start}\n"
        f"for _ in range(999):\n    {step}\n"
    )
    flags = "--torch", "--limit=1GiB", "--report", tmp_path / "r.html"
    done = spawn("run", *flags, tmp_path / "job.py")
    said = re.sub(r"\S*job\.py", "job.py", done.stderr.partition("The job ran out")[2])
    assert [text for text in expected if text not in said] == [], done.stderr


def test_the_debug_mode_covers_tensors():
    source = """
        import allocator, cupy, pytest, torch
        pool = allocator.install_torch(allocator.install(debug=True))
        assert torch.empty(9, device="cuda", dtype=torch.bfloat16).isnan().all()
        x = torch.ones(10, device="cuda", requires_grad=True)
        (x * x).sum().backward()
        pool.check()
        cupy.cuda.runtime.memset(x.grad.data_ptr(), 0, 44)
        with pytest.raises(AssertionError, match="byte 40 of its 40.*:6 in <module>"):
            pool.check()
        print(int(x.sum()))
    """
    assert run_python(source).split() == ["10"]


def test_it_is_too_late_once_pytorch_has_used_the_gpu():
    source = """
        import allocator, pytest, torch
        kept = torch.ones(1, device="cuda")
        with pytest.raises(RuntimeError, match="already used the GPU"):
            allocator.install_torch()
        print(int(kept + 1))
    """
    assert run_python(source) == "2\n"


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("compiled", "triton"),
        ("hugging_face", "accelerate"),
        ("lightning", "lightning"),
        ("graphs", "torch"),
    ],
)
def test_a_program_gives_what_it_does_under_pytorch_s_own_allocator(name, needs):
    def run_under(mode):
        command = [sys.executable, "-m", "tests.torch_programs", name, mode]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{mode}: {done.stderr[-3000:]}"
        return json.loads(done.stdout)

    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    with ThreadPoolExecutor() as threads:
        (expected, _), *ours = threads.map(run_under, ["own", "chunks", "virtual"])
    for result, warned in ours:
        assert result == pytest.approx(expected, rel=1e-3)  # cuDNN's choice varies from run to run.
        assert ["without CUDA graphs" in each for each in warned] == [True] * (name == "compiled")


def test_statistics_in_every_form(run):
    source = """
        for module in (torch.cuda, torch.accelerator):
            module.empty_cache()
            module.reset_peak_memory_stats()
            module.reset_accumulated_memory_stats()
            kept, array = full(1, 8 * MiB), cp.ones(MiB, "f")
            full(1, 64 * MiB)
            print(module.memory_allocated() // MiB, module.max_memory_allocated() // MiB)
            assert module.memory_reserved() == pool.total_bytes() >= 76 * MiB
            assert module.memory_stats()["allocation.all.freed"] == 1
            del kept, array
            module.empty_cache()
            assert module.memory_reserved() == 0 < module.max_memory_reserved()
        assert " 77824 KiB |" in torch.cuda.memory_summary(), torch.cuda.memory_summary()
        torch.cuda.set_per_process_memory_fraction(0.25)
        print(torch.cuda.get_per_process_memory_fraction())
        empty = [torch.cuda.caching_allocator_alloc(0) for _ in range(2)]
        [*map(torch.cuda.caching_allocator_delete, empty)]
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            kept = torch.empty(MiB, device="cuda")
        print(sum(each.self_device_memory_usage for each in profile.key_averages()) // MiB)
    """
    assert run(source) == ["12", "76", "12", "76", "0.25", "4"]


def test_cudnn_tries_its_algorithms_within_the_limit(run):
    source = """
        import warnings
        warnings.simplefilter("error", RuntimeWarning)
        layer, x = torch.nn.Conv2d(64, 64, 5).cuda(), torch.randn(32, 64, 96, 96, device="cuda")
        expected = layer(x).sum().item()
        torch.backends.cudnn.benchmark = True
        kept = full(1, 500 * MiB)
        layer(x[:31]).sum().backward()
        print(layer(x).sum().item() == pytest.approx(expected, rel=1e-2))
    """
    assert run(source) == ["True"]


def test_history_opens_in_both_viewers(run, tmp_path):
    source = f"""
        torch.cuda.memory._record_memory_history()
        def make():
            return full(1, 32 * MiB)
        kept = make()
        full(2)
        torch.cuda.memory._dump_snapshot("{tmp_path}/dump.pickle")
        from torch.cuda._memory_viz import segsum, trace_plot
        assert segsum(torch.cuda.memory._snapshot()) and trace_plot(torch.cuda.memory._snapshot())
        assert sum(s["total_size"] for s in torch.cuda.memory_snapshot()) == pool.total_bytes()
        torch.cuda.memory._record_memory_history(None)
        loaded = allocator.load_snapshot("{tmp_path}/dump.pickle")
        (block,) = [each for each in loaded.blocks if each.requested]
        print([frame.name for frame in block.frames][:2])
    """
    assert "".join(run(source)) == "['full','make']"


def test_graphs_in_one_pool_share_scratch_in_any_order(run):
    source = """
        x, graphs, outputs = full(1, 64 * MiB), [], []
        holder = torch.cuda.MemPool()
        for first in (None, holder.id):
            graphs.clear(), outputs.clear()
            for k in range(1, 9):
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(graphs[-1], pool=graphs[0].pool() if k > 1 else first):
                    outputs.append((x * 2 + x * k)[::16].clone())
            with torch.cuda.use_mem_pool(holder):
                for graph in reversed(graphs):
                    with torch.cuda.stream(torch.cuda.Stream()):
                        graph.replay()
            torch.cuda.synchronize()
            print([{int(y.min()), int(y.max())} for y in outputs] == [{k} for k in range(3, 11)])
            pool.trim()
            print(pool.total_bytes() < 330 * MiB)
        with pytest.raises(torch.OutOfMemoryError):  # PyTorch's pools lend no scratch.
            full(0, 850 * MiB)
        x.fill_(2)
        graphs[0].replay()
        print(int(outputs[0].max()))
    """
    assert run(source) == ["True"] * 4 + ["6"]


def test_graphed_callables_of_several_sizes_share_their_activations(run):
    source = """
        import warnings
        from torch import nn
        warnings.filterwarnings("ignore", "The AccumulateGrad")
        layers = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(8)]
        model, handle = nn.Sequential(*layers).cuda(), torch.cuda.graph_pool_handle()
        batches = [torch.randn(n * 4096, 256, device="cuda") for n in (4, 3, 2, 1)]
        weight = layers[0][0].weight

        def gradient(loss, **options):
            return torch.autograd.grad(loss, weight, **options)[0].clone()

        expected = [gradient(model(x).sum()) for x in batches]
        fast = [
            torch.cuda.make_graphed_callables(nn.Sequential(model), (x,), pool=handle)
            for x in batches
        ]
        losses = [f(x).sum() for f, x in zip(fast, batches)]  # PyTorch's allocator gets this wrong.
        found = [gradient(loss) for loss in losses]
        print(all(torch.allclose(a, b, 1e-3, 1e-2) for a, b in zip(found, expected)))
        print(any(graph.passed_bytes for graph in pool.snapshot().graphs))
        pool.check()
    """
    assert run(source) == ["True", "True"]


def test_an_input_that_is_still_alive_in_the_next_capture_is_not_taken_for_its_own(run):
    source = """
        import random
        x, handle, steps = full(1, 32 * MiB).view(-1, 512), torch.cuda.graph_pool_handle(), []
        weight = torch.eye(512, device="cuda")
        x @ weight
        for k in range(1, 9):
            make, read = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(make, pool=handle):
                hidden = (x.t() * k).t()[::2] @ weight
            with torch.cuda.graph(read, pool=handle):
                steps.append((k, make, read, (hidden[:, ::2] @ weight[::2]).max()))
        del hidden
        for k, make, read, result in steps + random.Random(0).choices(steps, k=40):
            make.replay(), read.replay()
            assert result == k
        print(sum(bool(graph.passed_bytes) for graph in pool.snapshot().graphs))
    """
    assert run(source) == ["8"]


@pytest.mark.parametrize("dropped", ["in the capture", "afterwards"])
def test_an_output_is_read_by_its_address_after_a_request_that_found_no_room(run, dropped):
    source = f"""
        x, graph = full(1, 64 * MiB), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x.repeat(4) + 1
            memory = cp.cuda.UnownedMemory(y.data_ptr(), y.nbytes, None, 0)
            if {dropped == "in the capture"}:
                del y
        y = None
        view = cp.ndarray(64 * MiB, "f", cp.cuda.MemoryPointer(memory, 0))
        graph.replay()
        with pytest.raises(torch.OutOfMemoryError):
            full(0, 800 * MiB)
        for step in (torch.cuda.empty_cache, pool.offload, pool.restore):
            step()
            print(int(view.min()), int(view.max()))
    """
    assert run(source) == ["2"] * 6


def test_every_kind_of_kernel_is_seen_to_read_what_passes_between_graphs(run):
    source = """
        x, weight = full(1).view(-1, 512), torch.eye(512, device="cuda")
        readers = [torch.sum, torch.amax, torch.mean, torch.norm, torch.count_nonzero, torch.exp]
        readers += [lambda h: h.sum(0), lambda h: h.int().sum(), lambda h: h.cumsum(1)]
        readers += [lambda h: h @ weight, lambda h: torch.cat([h, h]), lambda h: h.t().contiguous()]
        readers += [lambda h: h.view(torch.int32).sum(dtype=torch.int32)]
        for reader in readers * 4:
            expected, handle = reader(x * 2), torch.cuda.graph_pool_handle()
            make, read, other = (torch.cuda.CUDAGraph() for _ in range(3))
            with torch.cuda.graph(make, pool=handle):
                hidden = x * 2
            with torch.cuda.graph(read, pool=handle):
                result = reader(hidden)
            del hidden
            with torch.cuda.graph(other, pool=handle):
                full(0, 32 * MiB)
            make.replay(), other.replay(), read.replay()
            print(torch.equal(result, expected))
    """
    assert set(run(source)) == {"True"}


def test_work_on_an_outputs_address_may_still_be_queued_when_its_graph_goes(run):
    source = """
        x, graph = full(1, 64 * MiB), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            address = (x + 1).data_ptr()
        storage = torch._C._construct_storage_from_data_pointer(address, x.device, x.nbytes)
        view = x.new_empty(0).set_(storage)
        graph.replay()
        int(view.max())
        stall()
        largest = view.max()
        del graph
        pool.stats()
        print(int(largest))
    """
    assert run(source) == ["2"]


def test_a_table_that_is_filled_outside_survives_the_temporaries_of_its_graph(run):
    source = """
        for size in (4096, MiB // 2, MiB, 64 * MiB):
            x, graph, unread = full(1, size), torch.cuda.CUDAGraph(), []
            with torch.cuda.graph(graph):
                offset = (x * 2 + 1).max()
                read = torch.empty_like(x)
                y = read + offset
                for make in [x.new_empty] * 3 + [x.new, x.new_empty]:
                    unread.append(make(size // 16))
                    make(size // 16).fill_(3)
            read.fill_(10), [table.fill_(20) for table in unread]
            graph.replay()
            print(int(y.min()), int(y.max()), min(int(table.min()) for table in unread))
    """
    assert run(source) == ["13", "13", "20"] * 4


def test_symmetric_memory_and_a_pool_in_a_capture(run):
    source = """
        import torch.distributed._symmetric_memory as symmetric
        x = symmetric.empty(1024, device="cuda").fill_(2)
        holder, graph = torch.cuda.MemPool(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=holder.id), torch.cuda.use_mem_pool(holder):
            y = full(1) + 1
        graph.replay()
        print(int(x.sum()), int(y[0]), isinstance(holder, torch.cuda.MemPool))
    """
    assert run(source) == ["2048", "2", "True"]


def test_a_copy_between_devices_that_are_not_peers_takes_the_peer_call(run):
    """With one GPU, the device that the method is told of does not exist. Only that call minds."""
    source = """
        import ctypes
        from ctypes import c_bool, c_int, c_size_t, c_void_p
        from allocator.integrations.torch import client
        from allocator.support.symbols import symbol_at

        current = c_void_p.in_dll(ctypes.CDLL(torch._C.__file__), client._CURRENT).value
        original = ctypes.c_char.in_dll(ctypes.CDLL(torch._C.__file__), f"_ZTVN{client._CLASS}E")
        slots = (c_void_p * 60).from_address(ctypes.addressof(original) + 16)
        number = next(n for n in range(60) if symbol_at(slots[n]).name.endswith(client._COPY))
        method = (c_void_p * 60).from_address(c_void_p.from_address(current).value)[number]
        types = c_void_p, c_void_p, c_int, c_void_p, c_int, c_size_t, c_void_p, c_bool
        copy = ctypes.CFUNCTYPE(c_int, *types)(method)
        x, y = full(1), full(2)
        print(copy(current, x.data_ptr(), 0, y.data_ptr(), 63, 4, None, True), int(x[0]))
        print(copy(current, x.data_ptr(), 0, y.data_ptr(), 63, 4, None, False))
    """
    assert run(source) == ["0", "2", "101"]  # cudaErrorInvalidDevice


def test_what_cannot_work_names_the_way_out(run):
    source = """
        from multiprocessing.reduction import ForkingPickler
        import torch.multiprocessing
        from tests.readers import Reader
        from tests.rigs import CudaRig

        with pytest.raises(RuntimeError, match=r"cupy-allocator.*allocator.share"):
            ForkingPickler.dumps(full(1))
        with pytest.raises(RuntimeError, match=r"cupy-allocator.*upstream"):
            torch.cuda.MemPool(torch._C._cuda_getAllocator())
        (reader := Reader(CudaRig())).open(allocator.share(full(3)[5:]))
        bystanders = [full(7) for _ in range(4)]
        print(int(reader.extremes()[0][1]))
        reader.exit()
    """
    assert run(source) == ["3"]


def test_a_backward_pass_takes_the_tag_of_its_caller(run):
    source = """
        import contextlib, contextvars, threading
        from torch.autograd import grad
        from torch.utils.checkpoint import checkpoint

        class Doubling(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x * 2)
            backward = staticmethod(lambda _, g: torch.from_dlpack(cp.from_dlpack(g.clone()) * 2))

        def tag_of(tensor):
            chunks = pool.snapshot().chunks
            return next(c.tag for c in chunks if 0 <= tensor.data_ptr() - c.address < c.size)

        def gradient(tag, forward=torch.sin, start=lambda y, x: y.backward() or x.grad):
            x = full(1).requires_grad_()
            y = forward(x).sum()
            with allocator.tagged(tag) if tag else contextlib.nullcontext():
                return start(y, x)

        def in_a_thread(y, x):
            thread = threading.Thread(target=contextvars.copy_context().run, args=[y.backward])
            thread.start(), thread.join()
            return x.grad

        assert tag_of(gradient("a")) == "a"
        assert tag_of(gradient(None)) is None
        assert tag_of(gradient("b", start=lambda y, x: grad(y, x)[0])) == "b"
        assert tag_of(gradient("c", lambda x: checkpoint(torch.sin, x, use_reentrant=True))) == "c"
        assert tag_of(gradient("d", Doubling.apply)) == "d"
        assert tag_of(gradient("e", start=in_a_thread)) == "e"

        found = {tag: [] for tag in ("f", "g", None)}
        work = lambda tag: found[tag].extend(gradient(tag) for _ in range(20))
        threads = [threading.Thread(target=work, args=[tag]) for tag in found]
        [each.start() for each in threads], [each.join() for each in threads]
        print(*({*map(tag_of, gradients)} for gradients in found.values()))
    """
    assert run(source) == ["{'f'}", "{'g'}", "{None}"]


def test_one_model_trains_while_another_is_discarded(run):
    source = """
        def make():
            model = torch.nn.Sequential(torch.nn.Linear(4096, 16), torch.nn.Linear(16, 4096))
            return model.cuda(), torch.ones(8192, 4096, device="cuda")

        def step(model, x):
            model.zero_grad()
            model(x).square().mean().backward()
            return model[0].weight.grad.cpu()

        with allocator.tagged("actor"):  # It makes cuBLAS's workspaces, on two threads.
            step(*(actor := make()))
        critic = make()
        expected = step(*critic)
        pool.offload("actor", discard=True)
        assert pool.stats().by_tag["actor"].reserved_bytes == 0
        print(torch.equal(step(*critic), expected))
    """
    assert run(source) == ["True"]


@pytest.mark.parametrize("discard", [False, True])
def test_graphed_callables_sleep_before_their_first_replay(run, discard):
    source = f"""
        import warnings
        warnings.simplefilter("ignore", UserWarning)
        with allocator.tagged("a"):
            xs = [torch.randn(n, 1024, device="cuda", requires_grad=True) for n in (4096, 1024)]
            model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(3)]).cuda()
        state = [each.detach().cpu() for each in (*xs, *model.parameters())]
        expected = [torch.autograd.grad(model(x).square().sum(), x)[0].cpu() for x in xs]
        with allocator.tagged("a"):
            fast = torch.cuda.make_graphed_callables(
                tuple(lambda x: model(x) for _ in xs), tuple((x,) for x in xs))
        for _ in range(2):
            pool.offload("a", discard={discard})
            pool.trim()
            assert pool.stats().reserved_bytes <= 4 * MiB, pool.stats()
            pool.restore("a", keep_host=True)
            for tensor, saved in zip((*xs, *model.parameters()), state):
                tensor.data.copy_(saved)
            for number in (1, 0, 1):
                x = xs[number]
                found = torch.autograd.grad(fast[number](x).square().sum(), x)[0].cpu()
                assert torch.allclose(found, expected[number], atol=1e-4)
    """
    assert run(source) == []


@pytest.mark.parametrize("generator", ["None", "torch.Generator('cuda')"])
def test_other_graphs_keep_their_seed_when_the_first_one_s_tag_is_discarded(run, generator):
    source = f"""
        generator = {generator}

        def captured(tag):
            with allocator.tagged(tag):
                graph = torch.cuda.CUDAGraph()
                generator and graph.register_generator_state(generator)
                with torch.cuda.graph(graph):
                    return graph, torch.rand(10_000, device="cuda", generator=generator)

        first, earlier = captured("a"), captured("b")
        pool.offload("a", discard=True)
        for graph, values in (earlier, captured("b")):
            graph.replay()
            print(round(float(values.mean()), 1))
    """
    assert run(source) == ["0.5", "0.5"]


def test_a_state_dict_is_shared_whole(run):
    source = """
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).cuda().half()
        opened = allocator.share(state := model.state_dict()).open()
        assert (type(opened), opened._metadata) == (type(state), state._metadata)
        assert all(opened[name].data.ptr == tensor.data_ptr() for name, tensor in state.items())
        with pytest.raises(BufferError, match=r"the item \\['0.weight'\\]"):
            allocator.share(dict(model.named_parameters()))
    """
    assert run(source) == []
