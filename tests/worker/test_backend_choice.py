"""Which backend is chosen and why, against a stand-in for torch's view of the driver."""

import json
import pickle
import subprocess
import sys
import traceback

import pytest
import torch

from flodl_py import ConfigError, FlodlError
from flodl_py.worker import Accelerator, FallbackReason, GpuUnavailableError, _startup
from flodl_py.worker._capabilities import probe

ARCHITECTURES = ["sm_100", "sm_75", "sm_90a", "compute_120"]


def raising(error):
    def function(*_):
        raise error

    return function


@pytest.fixture
def machine(monkeypatch):
    """Describe a machine. By default it has one healthy GPU of compute capability 9.0."""
    real_samples = _startup.sample_results

    def describe(built=True, devices=((9, 0),), current=0, samples=None, stream=None, **cuda):
        functions = {
            "init": lambda: None,
            "current_device": lambda: current,
            "device_count": lambda: len(devices),
            "get_device_capability": lambda index: devices[index],
            "get_device_name": lambda index: f"GPU {index}",
            "get_arch_list": lambda: ARCHITECTURES,
        }
        for name, function in (functions | cuda).items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(_startup, "device_stream", stream or (lambda device: None))
        on_cpu = real_samples(_startup.Executor(torch.device("cpu")))
        on_gpu = samples or (lambda: on_cpu)
        monkeypatch.setattr(
            _startup, "sample_results", lambda e: on_cpu if e.device.type == "cpu" else on_gpu()
        )

    return describe


BROKEN_MACHINES = [
    ("cuda_feature_not_built", {"built": False, "devices": ()}),
    ("driver_runtime_failure", {"init": raising(RuntimeError("Found no NVIDIA driver"))}),
    ("driver_runtime_failure", {"get_device_capability": raising(AssertionError("unknown"))}),
    ("driver_runtime_failure", {"stream": raising(RuntimeError("CUDA error: unknown error"))}),
    ("device_unavailable", {"init": raising(RuntimeError("No CUDA GPUs are available"))}),
    ("device_unavailable", {"devices": ()}),
    ("unsupported_hardware", {"devices": ((7, 0),), "samples": raising(RuntimeError("PTX"))}),
    ("kernel_specialization_unavailable", {"samples": raising(RuntimeError("no kernel image"))}),
    ("kernel_specialization_unavailable", {"samples": lambda: [[0.0]]}),
]


@pytest.mark.parametrize(("reason", "facts"), BROKEN_MACHINES)
def test_prefer_gpu_falls_back_says_why_and_still_computes(machine, capsys, reason, facts):
    machine(**facts)
    acc = Accelerator()
    assert (acc.backend, acc.device.type, acc.fallback.reason) == ("cpu", "cpu", reason)
    assert acc.capabilities.usable_devices == ()
    log = capsys.readouterr().err
    assert reason in log and acc.fallback.detail in log and reason in repr(acc)
    assert acc.poisson_encode(torch.tensor([0.0, 1.0]), 1).tolist() == [0, 1]


@pytest.mark.parametrize(("reason", "facts"), BROKEN_MACHINES)
def test_require_gpu_fails_closed(machine, reason, facts):
    machine(**facts)
    with pytest.raises(GpuUnavailableError, match=reason) as caught:
        Accelerator(policy="require_gpu")
    assert isinstance(caught.value, FlodlError)
    assert caught.value.reason is FallbackReason(reason)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("policy", ["prefer_gpu", "require_gpu"])
@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
def test_a_healthy_gpu_is_used(machine, capsys, policy, capability):
    machine(devices=(capability,))
    acc = Accelerator(policy)
    report = acc.capabilities
    assert (acc.backend, acc.fallback, acc.device) == ("cuda", None, torch.device("cuda", 0))
    assert report.cuda_built and report.runtime_available and report.device_available
    assert report.kernels_available
    assert (report.compute_capability, report.minimum_compute_capability) == (capability, (7, 5))
    assert not capsys.readouterr().err


def test_a_good_start_outranks_an_earlier_failure(machine):
    machine(init=raising(RuntimeError("driver is still loading")))
    assert not Accelerator().capabilities.runtime_available
    machine()
    assert Accelerator().capabilities.runtime_available


def test_a_typed_failure_outranks_the_probed_facts(machine):
    machine(stream=raising(RuntimeError("CUDA-capable device(s) is/are busy or unavailable")))
    assert probe().device_available
    report = Accelerator().capabilities
    assert report.fallback.reason == "device_unavailable"
    assert (report.runtime_available, report.device_available) == (True, False)


def test_the_detail_is_sanitised_everywhere(machine, capsys):
    message = "PTX load failed module=/home/ada/private.ptx InvalidPtx"
    machine(samples=raising(RuntimeError(message)))
    acc = Accelerator()
    assert acc.fallback.detail == "PTX load failed module=<path> InvalidPtx"
    assert acc.capabilities.kernels_available is False
    with pytest.raises(GpuUnavailableError) as caught:
        Accelerator("require_gpu")
    shown = capsys.readouterr().err + "".join(traceback.format_exception(caught.value))
    assert "private.ptx" not in shown


def test_the_probe_lists_usable_devices_and_runs_nothing(machine):
    machine(devices=((6, 1), (9, 0), (8, 6)), stream=raising(SystemExit()))
    report = probe()
    assert (report.usable_devices, report.kernels_available) == ((1, 2), None)


def test_the_device_is_the_current_one_unless_named(machine):
    machine(devices=((6, 1), (9, 0), (8, 6)), current=1)
    assert Accelerator().device.index == 1
    assert Accelerator(device=2).capabilities.device_name == "GPU 2"
    assert Accelerator(device=0).fallback.reason == "unsupported_hardware"
    assert Accelerator(device=3).fallback.reason == "device_unavailable"


def test_without_a_known_floor_the_trial_run_decides(machine):
    machine(devices=((1, 0),), get_arch_list=lambda: ["gfx90a"])
    assert Accelerator().backend == "cuda"


def test_the_trial_run_has_known_answers(acc):
    assert _startup.sample_results(acc._executor) == [[0, 1, 0, 0], [3.0, -7.0]]


@pytest.mark.parametrize("arguments", [{"policy": "gpu"}, {"device": -1}, {"device": "cuda"}])
def test_bad_settings_are_refused(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        Accelerator(**arguments)


def test_importing_without_torch_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; import flodl_py.worker"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ModuleNotFoundError" in result.stderr and "flodl-py[torch]" in result.stderr


def test_the_fallback_warning_obeys_the_log_settings(machine, monkeypatch, capsys):
    machine(built=False)
    monkeypatch.setenv("FLODL_LOG_FORMAT", "json")
    monkeypatch.setenv("FLODL_LOG_LEVEL", "warning")
    Accelerator()
    assert json.loads(capsys.readouterr().err)["reason"] == "cuda_feature_not_built"
    monkeypatch.setenv("FLODL_LOG_LEVEL", "error")
    Accelerator()
    assert not capsys.readouterr().err
