"""A trainer and a server that take turns on one GPU, each in a process of its own.

Each side keeps its memory under a tag, and sleeps while the other works. The trainer hands over its
weights without a copy, and the server loads them into the model that its graph runs. This needs
PyTorch.
"""

import multiprocessing

import torch

import allocator

WIDTH, BATCH, TURNS = 2048, 256, 3


def make_model():
    layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()) for _ in range(8)]
    return torch.nn.Sequential(*sum(layers, ())).cuda()


def requests():
    return torch.linspace(-1, 1, BATCH * WIDTH, device="cuda").view(BATCH, WIDTH)


def serve(pipe):
    pool = allocator.install_torch()
    with allocator.tagged("server"), torch.no_grad():
        model, x, graph = make_model(), requests(), torch.cuda.CUDAGraph()
        model(x)  # Warm up.
        with torch.cuda.graph(graph):
            answers = model(x)
    pool.offload("server", discard=True)  # Each turn brings new weights, so nothing is copied.
    pipe.send("asleep")

    while (handle := pipe.recv()) is not None:
        pool.restore("server")  # A model with buffers outside its state_dict must refill those too.
        model.load_state_dict({name: torch.from_dlpack(a) for name, a in handle.open().items()})
        torch.cuda.synchronize()
        handle.close()
        pipe.send("loaded")
        pipe.recv()  # The trainer is now asleep.
        x.copy_(requests())
        graph.replay()
        result = answers.cpu().numpy()
        pool.offload("server", discard=True)
        pipe.send((result, pool.stats().by_tag["server"].reserved_bytes))


def train(pipe):
    pool = allocator.install_torch()
    with allocator.tagged("trainer"):
        model, x = make_model(), requests()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    pipe.recv()

    for turn in range(TURNS):
        with allocator.tagged("trainer"):  # The gradients and the optimizer's state get the tag.
            for _ in range(5):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), x).backward()
                optimizer.step()
            expected = model(x).detach().cpu()
        pipe.send(allocator.share(model.state_dict()))
        pipe.recv()  # The server has copied the weights and let them go, so they can move.
        freed = pool.offload("trainer")
        left = pool.stats().reserved_bytes
        pipe.send("your turn")
        answers, server_left = pipe.recv()
        pool.restore("trainer", keep_host=True)
        assert torch.allclose(torch.from_numpy(answers), expected, atol=1e-4)
        print(
            f"turn {turn}: the trainer freed {freed >> 20} MiB and kept {left >> 20}, "
            f"and the server kept {server_left >> 20}"
        )
    pipe.send(None)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    theirs.close()
    train(ours)
    server.join()
