"""What the ranks run for `checks.py`."""

import contextlib
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, TensorDataset

import flodl_py
import flodl_py.distributed
from flodl_py._training.compiled_steps import _compiled_for
from flodl_py.worker._staging import Staging, pinned_bytes

BATCH = 32
_SCALE = 256.0
_OVERFLOWS = (2, 7, 8)  # the batches whose steps a scaler must leave out


def _parts(device, size, **adam):
    torch.manual_seed(0)
    x = torch.randn(size, 16)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(device.name)
    dataset = TensorDataset(x.to(device.name), x[:, :4].sum(1, keepdim=True).to(device.name))
    return model, torch.optim.AdamW(model.parameters(), 0.01, **adam), DataLoader(dataset, BATCH)


def train(device, policy=None, *, compiles=None, scales=False, fused=False, epochs=3, **options):
    """With no policy, one process's training. `compiles` is "model", "step" or a kind of graph."""
    model, optimizer, loader = _parts(device, 20 * BATCH, fused=fused)
    x, y = loader.dataset.tensors
    before = nn.functional.mse_loss(model(x), y).item()
    scaler = torch.amp.GradScaler(device.name, init_scale=_SCALE, enabled=scales)
    forward, step, graphs = _compiled(device, compiles, model, optimizer, x[:BATCH])
    counts = range(epochs)
    if policy:
        run = flodl_py.join(model, optimizer, loader, policy=policy, **options)
        counts, loader = run.epochs(epochs), run.loader
    batches, states = 0, set()  # catching up gives the optimizer new tensors
    for _ in counts:
        for inputs, targets in loader:
            batches += 1
            optimizer.zero_grad()
            with torch.autocast(device.name, torch.float16, enabled=scales):
                loss = nn.functional.mse_loss(forward(inputs), targets)
            scaler.scale(loss * (1e9 if scales and batches in _OVERFLOWS else 1)).backward()
            scaler.step(optimizer) if scales else step()
            scaler.update()
            states.add(optimizer.state.get(model[0].weight, {}).get("exp_avg"))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    with torch.no_grad():
        after = nn.functional.mse_loss(nn.Sequential(*model)(x), y).item()
    return {
        "weights": weights,
        "digest": xxhash.xxh3_64_hexdigest(weights.numpy().tobytes()),
        "loss": after / before,
        "scale": scaler.get_scale() / _SCALE if scales else 1,
        "batches": batches,
        "steps": run._driver.steps_taken if policy else batches,
        "graphs": graphs(),
        "uncaptured": counters["inductor"]["cudagraph_skips"],
        "kinds_of_step": len(_compiled_for.get(optimizer, ())) * len(states),
    }


def _compiled(device, compiles, model, optimizer, sample):
    """The forward, the step, and a count of the graphs that the compiler has made."""
    if compiles == "graphed callable":
        inputs = (sample.clone(),)  # which each call overwrites
        return torch.cuda.make_graphed_callables(model, inputs), optimizer.step, lambda: 1
    if compiles is None:
        return model, optimizer.step, lambda: 0
    torch.compiler.reset()
    counters.clear()
    how = {"backend": "inductor" if device.name == "cuda" else "aot_eager"}
    if compiles == "reduce-overhead":
        how["mode"] = compiles
    count = lambda: counters["stats"]["unique_graphs"]  # noqa: E731
    if compiles == "step":
        return model, torch.compile(lambda: optimizer.step(), **how), count
    return torch.compile(model, **how), optimizer.step, count


def time_steps(device, policy, step_s, steps):
    """Steps that are launched at once, and take the device `step_s` each."""
    model, optimizer, loader = _parts(device, steps * BATCH)
    device.occupy(0)
    run = flodl_py.join(model, optimizer, loader, policy=policy)
    local, sync, marks = run._driver.local, run._driver.machine.sync, []
    with device.counting_waits() as waits:
        for _ in run.epochs(1):
            for inputs, targets in run.loader:
                marks.append((waits(), None if sync.pending else local.last_round))
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(inputs), targets)
                device.occupy(step_s * (len(inputs) / BATCH))
                loss.backward()
                optimizer.step()
    # For each step that no window came near, whether it waited.
    waited = [b > a for (a, before), (b, after) in pairwise(marks) if before and before is after]
    return {"step_s": local.counter.profile().pace * BATCH, "waited": waited}


def refusal_of_a_graph(device, captures, policy):
    """`captures` is "before the loop" or "in the loop"."""
    is_real = device.name == "cuda"
    model, optimizer, loader = _parts(device, 8 * BATCH, capturable=is_real)
    inputs, targets = next(iter(loader))

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    capture = _capture if is_real else _pretend_to_capture
    graph = capture(step) if captures == "before the loop" else None
    run = flodl_py.join(model, optimizer, loader, policy=policy)
    try:
        with contextlib.closing(run.epochs(1)) as epochs:
            for _ in epochs:
                for _ in run.loader:
                    graph = graph or capture(step)
                    graph.replay()
    except flodl_py.ConfigError as error:
        return str(error)
    return "it was not refused"


def _capture(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # which makes the optimizer's state
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph


def _pretend_to_capture(step):
    is_so = mock.Mock(return_value=True)
    with mock.patch.multiple(torch.cuda, is_initialized=is_so, is_current_stream_capturing=is_so):
        step()
    return SimpleNamespace(replay=lambda: torch.cuda.CUDAGraph.replay(None))


def use_the_backend(device):
    """With `device_id`, through DDP, a new group and a batch of messages."""
    with contextlib.ExitStack() as stack:
        if device.name == "cpu" and hasattr(torch.accelerator, "current_accelerator"):
            found = {"current_accelerator": lambda **_: torch.device("cuda")}
            stack.enter_context(
                mock.patch.multiple(torch.accelerator, device_count=lambda: 1, **found)
            )
        dist.init_process_group("flodl", device_id=torch.device("cuda", 0))
    try:
        rank = dist.get_rank()
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False).to(device.name))
        own = torch.full((1, 2), 2.0 * rank, device=device.name)
        model(own).sum().backward()
        theirs = torch.empty_like(own)
        messages = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        for work in dist.batch_isend_irecv(messages):
            work.wait()
        dist.all_reduce(own, group=dist.new_group())
        dist.barrier()
        return [model.module.weight.grad[0], theirs[0], own[0]]
    finally:
        dist.destroy_process_group()


def pin(device, nbytes):
    """Whether it is pinned, what torch locked for it, and what was expected."""
    if not hasattr(torch.cuda, "host_memory_stats"):
        return None
    key = "allocated_bytes.current"
    before = torch.cuda.host_memory_stats().get(key, 0)
    buffer = Staging().slot("a", nbytes)
    return buffer.is_pinned(), torch.cuda.host_memory_stats()[key] - before, pinned_bytes(nbytes)


def count_gpus(device):
    return torch.cuda.device_count()
