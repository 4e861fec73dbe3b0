"""Runs PyTorch's own `distributed_test` against the backend: `make test-pytorch`.

`python -m tests.distributed.pytorch_suite [WORD...]` runs the cases whose names hold a WORD.
The bodies are PyTorch's, unchanged. Only the guards differ: a case that PyTorch keeps for gloo or
MPI runs too, and so does one that it keeps for 8 ranks, since none names a rank above 3.
"""

import importlib.util
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import unittest
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

from tests.harness.cluster import Cluster

RANKS = 4
LIMIT_S = 90
SUITE = "torch.testing._internal.distributed.distributed_test"
NEEDS_A_GPU = "needs a GPU"
# By a part of the name. These cases are guarded, but need neither a GPU nor a certain backend.
UNGUARDED = ("new_subgroups", "broadcast_object_list")
LEFT_OUT = {
    "cuda": NEEDS_A_GPU,
    "nccl": NEEDS_A_GPU,
    "monitored_barrier": "torch allows monitored_barrier on gloo alone",
    "barrier_timeout_arg": "expects the words of gloo's error",
}


class _Adapted:
    def _test_accumulate_gradients_no_sync(self, *arguments, **options):
        """It picks its model by the backend's name, and has none for others. The group is ours."""
        with mock.patch.object(self.module, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*arguments, **options)


def load_suites():
    """The suite as each backend would see it, since its guards are decided on import."""
    from torch.testing._internal import common_distributed as common

    common.skip_if_small_worldsize = lambda case: case
    common.skip_if_no_gpu = unittest.skip(NEEDS_A_GPU)
    common.skip_if_lt_x_gpu = lambda count, allow_cpu=False: unittest.skipIf(
        not allow_cpu, NEEDS_A_GPU
    )
    suites = []
    for backend in ("gloo", "mpi"):
        os.environ["BACKEND"] = backend
        origin = importlib.util.find_spec(SUITE).origin
        spec = importlib.util.spec_from_file_location(f"suite_for_{backend}", origin)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.BACKEND = os.environ["BACKEND"] = "flodl"
        bases = (module.TestDistBackend, module.DistributedTest._DistTestBase)
        suites.append(type("Suite", (_Adapted, *bases), {"module": module}))
    return suites


def guards_of(case):
    """Why PyTorch would skip it, from the outermost guard inwards."""
    reasons = []
    while case:
        if getattr(case, "__unittest_skip__", False):
            reasons.append(case.__unittest_skip_why__)
        case = getattr(case, "__wrapped__", None)
    return reasons


def choose(name, suites):
    """A suite in which the case can run, or else why none can."""
    for part, why in LEFT_OUT.items():
        if part in name:
            return why
    if name == "test_new_subgroups_by_enumeration":  # it picks its group by its GPU's number
        return NEEDS_A_GPU
    if any(part in name for part in UNGUARDED):
        setattr(suites[0], name, inspect.unwrap(getattr(suites[0], name)))
    for suite in suites:
        if not guards_of(getattr(suite, name)):
            return suite
    guards = guards_of(getattr(suites[0], name))
    return NEEDS_A_GPU if NEEDS_A_GPU in guards else guards[0]


def run_rank(suite, name, rank, folder, hosts):
    os.environ["FLODL_RELAY"] = hosts.relay_of(rank)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    _parent, pipe = multiprocessing.Pipe()
    suite._run(rank, name, str(folder / "store"), pipe)


def run_case(suite, name, hosts):
    """Nothing if it passed, else what its ranks said."""
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        for inner in ("barrier", "test_dir"):
            (folder / inner).mkdir()
        os.environ["TEMP_DIR"] = path
        suite.module.INIT_METHOD = f"file://{folder}/second-store"
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=run_rank, args=(suite, name, n, folder, hosts)) for n in range(RANKS)]
        for rank in ranks:
            rank.start()
        give_up = time.monotonic() + LIMIT_S
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks) or not wait(
                running, give_up - time.monotonic()
            ):
                break
        statuses = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
            rank.join()
        if statuses == [0] * RANKS:
            return None
        return f"exit statuses {statuses}\n{(folder / 'log').read_text()[-3000:]}"


def main(words):
    os.environ.update(WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["INIT_METHOD"] = "file://"  # a guard looks at this, and each case gets its own
    suites, counts = load_suites(), Counter()
    importlib.import_module("flodl_py.distributed._creation")  # once, and not in every rank
    hosts = Cluster([2, 2]).start()  # two relays, which every case shares
    os.environ.update(hosts.env)
    try:
        for name in unittest.TestLoader().getTestCaseNames(suites[0]):
            if words and not any(word in name for word in words):
                continue
            if isinstance(suite := choose(name, suites), str):
                counts[f"left out: {suite}"] += 1
                continue
            failure = run_case(suite, name, hosts)
            counts["failed" if failure else "passed"] += 1
            print(f"FAILED {name}: {failure}" if failure else f"passed {name}", flush=True)
    finally:
        hosts.close()
    for kind, count in counts.most_common():
        print(f"{count:4} {kind}")
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
