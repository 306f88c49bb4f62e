"""Ordinary PyTorch programs. `python -m tests.torch_programs NAME ALLOCATOR` prints one's result.

The allocator is "own", or a growth mode.
"""

import contextlib
import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

DEVICE = "cuda"


def language_model():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=500, num_attention_heads=4, **sizes)
    return transformers, transformers.LlamaForCausalLM(config)


def convolutions():
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 4))


def hugging_face(folder):
    transformers, model = language_model()
    model.save_pretrained(folder)
    results = []
    for device_map in (DEVICE, "auto"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
        assert model.device.type == DEVICE
        prompt = torch.tensor([[1, 5, 7, 9]], device=model.device)
        results += model.generate(prompt, max_new_tokens=12, do_sample=False)[0].tolist()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(500, (32, 16))]
    options = {"max_steps": 4, "skip_memory_metrics": False, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, report_to=[], save_strategy="no", **options)
    metrics = transformers.Trainer(model, arguments, train_dataset=data).train().metrics
    assert metrics["train_mem_gpu_alloc_delta"] > 0 < metrics["train_mem_gpu_peaked_delta"]
    return [*results, metrics["train_loss"]]


def lightning(folder):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = convolutions()

        def training_step(self, batch):
            losses.append((loss := self.net(batch).square().mean()).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    torch.backends.cudnn.allow_tf32 = False  # In TF32, the algorithms that it picks differ by 0.1%.
    logging.disable(logging.WARNING)
    losses, logger = [], pl.loggers.CSVLogger(folder)
    options = {"max_epochs": 1, "log_every_n_steps": 1, "enable_progress_bar": False}
    options |= {"enable_checkpointing": False, "enable_model_summary": False, "benchmark": True}
    monitor = pl.callbacks.DeviceStatsMonitor(cpu_stats=DEVICE == "cpu")
    trainer = pl.Trainer(accelerator=DEVICE, devices=1, logger=logger, callbacks=monitor, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(32, 3, 64, 64), batch_size=8))
    assert "allocated_bytes.all.peak" in Path(logger.log_dir, "metrics.csv").read_text()
    return losses


def compiled(folder):
    """Training, a graph break with an allocation in it, and an input that is not aligned."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(DEVICE)

    def step(x):
        y = model(x)
        torch._dynamo.graph_break()
        return (y * y[y > 0].mean()).sum()

    results, data = [], torch.randn(32 * 64 + 1, device=DEVICE)
    fast = torch.compile(step, mode="reduce-overhead")
    for start in (0, 0, 0, 1):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        (loss := fast(data[start : start + 32 * 64].view(32, 64))).backward()
        results += [loss.item(), model[0].weight.grad.sum().item()]
    simple = torch.compile(lambda x: x.sin() * 2, backend="cudagraphs")
    return results + [simple(data + n).sum().item() for n in range(3)]


def graphs(folder):
    """A whole training step with dropout, modules in one pool, and a graph that is kept."""
    model = nn.Sequential(nn.Linear(512, 2048), nn.Dropout(0.1), nn.Linear(2048, 512)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    batch, side = torch.randn(1024, 512, device=DEVICE), torch.cuda.Stream()

    def step():
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        return loss

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph, results = torch.cuda.CUDAGraph(keep_graph=True), []
    with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
        loss = step()
    graph.instantiate()
    for _ in range(4):
        batch.normal_()
        graph.replay()
        torch.cuda.empty_cache()
        results.append(loss.item())
    layers = tuple(nn.Sequential(nn.Linear(512, 512), nn.GELU()).to(DEVICE) for _ in range(3))
    samples = tuple((torch.randn_like(batch).requires_grad_(),) for _ in layers)
    network = nn.Sequential(*torch.cuda.make_graphed_callables(layers, samples))
    for _ in range(3):
        network(x := torch.randn_like(batch).requires_grad_()).square().sum().backward()
        results += [x.grad.abs().sum().item(), layers[0][0].weight.grad.abs().sum().item()]
    return results


def main(name, mode):
    if mode != "own":
        import allocator

        allocator.install_torch(pool := allocator.install(growth=mode))
    torch.manual_seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(sys.stderr),
    ):
        warnings.simplefilter("always")
        result = globals()[name](folder)
    if mode != "own":
        pool.check()
        assert pool.stats().allocs
    print(json.dumps([result, [str(w.message) for w in caught if w.category is RuntimeWarning]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
