"""The share of time that a GPU waits for a run: `python -m benchmarks.gpu_wait`.

Two ranks on one card train a transformer, each behind a relay of its own. The same two processes
take the same steps without `join` first. The wait is the part of that throughput which is lost.
"""

import argparse
import contextlib
import math
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import flodl_py
from benchmarks.report import Table
from tests.gpu.pair import Pair

TARGET = 0.03
# The others sync at every step, so their wait is the sync's time.
WITH_WINDOWS = ("cadence", "async", "auto")
BATCH, TOKENS, WIDTH, LAYERS = 128, 512, 512, 6
FAKE_STEP_S = 0.02


def _model_and_loss(device):
    torch.manual_seed(0)
    if device.name == "cpu":
        model = nn.Linear(WIDTH, WIDTH)

        def loss_of(samples):
            device.occupy(FAKE_STEP_S * samples / BATCH)
            return model.bias.square().mean() + model.weight[0].square().mean()

        return model, loss_of
    layers = [nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(*layers).to(device.name)
    # About 7 GiB of activations on the largest cards, and in proportion on others.
    memory = torch.cuda.get_device_properties(device.name).total_memory
    tokens = min(TOKENS, TOKENS * memory // (40 << 30))

    def loss_of(samples):
        inputs = torch.randn(samples, tokens, WIDTH, device=device.name)
        with torch.autocast(device.name, torch.bfloat16):
            return nn.functional.mse_loss(model(inputs), inputs.roll(1, 1))

    return model, loss_of


def samples_per_s(device, policy, warm_s, seconds):
    """One rank's, after `warm_s`. Over whole windows, since `seconds` may hold very few syncs."""
    model, loss_of = _model_and_loss(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    loader, epochs, run = DataLoader(range(20_000 * BATCH), BATCH), range(1), None
    if policy:
        run = flodl_py.join(model, optimizer, loader, policy=policy)
        loader, epochs = run.loader, run.epochs(1)
    marks = []  # the time and the samples so far, with the device idle
    samples, window, warm_at, ends_at = 0, 0, time.monotonic() + warm_s, math.inf
    for _ in epochs:
        for batch in loader:
            before = window
            window = run._driver.local.replicated.windows if run else samples // (20 * BATCH)
            if window != before:
                device.wait()  # with no run, nothing else would keep the script near the device
                if (now := time.monotonic()) > warm_at and ends_at == math.inf:
                    marks.append((now, samples))
                    if now >= marks[0][0] + seconds:
                        ends_at = now + seconds / 8  # so that the other's last mark has company
            optimizer.zero_grad()
            loss_of(len(batch)).backward()
            optimizer.step()
            samples += len(batch)
            if time.monotonic() > ends_at:
                if not run:
                    break
                run.stop()
    if len(marks) < 2:  # it rested
        return 0.0
    (began, first), *_, (ended, last) = marks
    return (last - first) / (ended - began)


def measure(device, seconds=None):
    """Returns whether a target was missed."""
    seconds = seconds or (20 if device == "cuda" else 4)
    table = Table("Policy", "Samples/s", "Without `join`", "The device waits", "Target")
    with contextlib.closing(Pair(device, "benchmarks.gpu_wait")) as pair:

        def rate(policy):
            warm_s = seconds * (1.5 if policy in WITH_WINDOWS else 0.25)  # for windows to grow
            rates = pair.run("samples_per_s", policy=policy, warm_s=warm_s, seconds=seconds)
            return sum(rates) * all(rates)  # a rank alone would have no sync to wait for

        plain = rate(None)
        for policy in (*WITH_WINDOWS, "sync", "exact"):
            wait, has_target = 1 - (joined := rate(policy)) / plain, policy in WITH_WINDOWS
            cells = policy, f"{joined:.0f}", f"{plain:.0f}", f"{wait:.1%}"
            target = f"under {TARGET:.0%}" * has_target
            table.row(*cells, target, met=wait < TARGET if has_target else None)
    return table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a stand-in")
    parser.add_argument("--seconds", type=float, help="for which each policy is timed")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. Try --device cpu.")
    sys.exit(measure(options.device, options.seconds))
