"""Ordering, failures and closing: against a recording stream anywhere, and for real on a GPU."""

import traceback
from contextlib import contextmanager, nullcontext

import pytest
import torch

from flodl_py import ConfigError
from flodl_py.worker import Accelerator, KernelError, _spiking, quantize_ternary
from flodl_py.worker._executor import Executor
from flodl_py.worker._streams import device_stream

QUEUED = ["wait for caller", "record", "record", "device", "enter", "kernel", "leave"]


class RecordingStream:
    device = torch.device("cpu")

    def __init__(self):
        self.events = []
        self.kernel_error = self.sync_error = None

    def wait_stream(self, other):
        self.events.append(f"wait for {other}")

    def synchronize(self):
        self.events.append("synchronize")
        if self.sync_error:
            raise self.sync_error

    def guard(self, device):
        self.events.append("device")
        return nullcontext()

    @contextmanager
    def current(self):
        self.events.append("enter")
        try:
            yield
        finally:
            self.events.append("leave")

    def kernel(self, *_, **__):
        self.events.append("kernel")
        if self.kernel_error:
            raise self.kernel_error


@pytest.fixture
def stream(monkeypatch):
    stream = RecordingStream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "caller")
    monkeypatch.setattr(torch.cuda, "device", stream.guard)
    monkeypatch.setattr(torch.cuda, "stream", RecordingStream.current)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: s.events.append("record"))
    monkeypatch.setattr(_spiking, "_poisson", stream.kernel)
    return stream


@pytest.fixture
def recorded(monkeypatch, stream):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    acc = Accelerator()
    acc._executor = Executor(stream.device, stream)
    return acc


def test_a_blocking_call_follows_the_caller_and_then_waits(recorded, stream):
    recorded.poisson_encode(torch.ones(2), 0)
    assert stream.events == [*QUEUED, "synchronize"]


def test_a_non_blocking_call_waits_only_when_asked(recorded, stream):
    recorded.poisson_encode(torch.ones(2), 0, non_blocking=True)
    assert stream.events == QUEUED
    recorded.synchronize()
    assert stream.events == [*QUEUED, "synchronize"]


def test_bad_arguments_queue_nothing(recorded, stream):
    with pytest.raises(ConfigError):
        recorded.poisson_encode(torch.ones(2), 0, out=torch.ones(1))
    assert stream.events == []


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_failed_launch_drains_the_stream_and_keeps_its_own_error(recorded, stream, non_blocking):
    stream.kernel_error = RuntimeError("cannot load /home/ada/private.so")
    stream.sync_error = RuntimeError("a later failure")
    with pytest.raises(KernelError, match=r"^poisson_encode failed: cannot load <path>$") as caught:
        recorded.poisson_encode(torch.ones(2), 0, non_blocking=non_blocking)
    assert stream.events == [*QUEUED, "synchronize"]
    assert "private.so" not in "".join(traceback.format_exception(caught.value))


def test_a_late_failure_is_raised_by_synchronize(recorded, stream):
    stream.sync_error = RuntimeError("illegal memory access, token=abc")
    with pytest.raises(KernelError, match="illegal memory access, token=<redacted>"):
        recorded.synchronize()


def test_close_waits_once_and_logs_a_failure(recorded, stream, capsys):
    stream.sync_error = RuntimeError("device lost")
    recorded.close()
    recorded.close()
    assert stream.events == ["synchronize"]
    assert "device lost" in capsys.readouterr().err


@pytest.mark.parametrize(("body_error", "raised"), [(None, KernelError), (KeyError, KeyError)])
def test_leaving_a_block_reports_the_first_failure(recorded, stream, body_error, raised):
    stream.sync_error = RuntimeError("device lost")
    with pytest.raises(raised), recorded:
        if body_error:
            raise body_error
    assert "closed" in repr(recorded)


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_closed_accelerator_refuses_even_empty_work(recorded, size, non_blocking):
    recorded.close()
    with pytest.raises(ConfigError, match="closed"):
        recorded.poisson_encode(torch.ones(size), 0, non_blocking=non_blocking)
    with pytest.raises(ConfigError, match="closed"):
        recorded.synchronize()


def keep_busy():
    """Hold the current stream for about 100 ms."""
    torch.cuda._sleep(200_000_000)


@pytest.mark.gpu
def test_a_device_has_one_side_stream():
    current = torch.device("cuda", torch.cuda.current_device())
    assert device_stream(torch.device("cuda")) is device_stream(current)
    assert device_stream(current) != torch.cuda.current_stream()


@pytest.mark.gpu
def test_a_kernel_sees_what_the_callers_stream_still_has_to_write():
    with Accelerator("require_gpu") as acc, torch.cuda.stream(torch.cuda.Stream()):
        caller = torch.cuda.current_stream()
        stimuli = torch.zeros(1024, device=acc.device)
        keep_busy()
        stimuli.fill_(1.0)
        assert acc.poisson_encode(stimuli, 0).all()
        assert torch.cuda.current_stream() == caller


@pytest.mark.gpu
def test_an_input_may_be_dropped_while_its_kernel_is_queued():
    with Accelerator("require_gpu") as acc:
        with torch.cuda.stream(device_stream(acc.device)):
            keep_busy()
        spikes = acc.poisson_encode(torch.ones(1024, device=acc.device), 0, non_blocking=True)
        torch.zeros(1024, device=acc.device)  # takes the input's memory if that is free
        acc.synchronize()
        assert spikes.all()


@pytest.mark.gpu
def test_the_gpu_quantises_like_the_cpu():
    weights = torch.randn(300, 500, generator=torch.Generator().manual_seed(0))
    packed, scales = quantize_ternary(weights)
    gpu_packed, gpu_scales = quantize_ternary(weights.cuda())
    assert gpu_packed.is_cuda and gpu_packed.tolist() == packed.tolist()
    torch.testing.assert_close(gpu_scales.cpu(), scales)
