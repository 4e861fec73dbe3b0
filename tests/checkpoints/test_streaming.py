"""A checkpoint passes through a file, and is never whole in memory."""

import resource
import tracemalloc
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from flodl_py._base.limits import MIB
from flodl_py._localsgd import actions as a
from flodl_py._localsgd.checkpoint_actions import BaseWantedError
from flodl_py._localsgd.checkpoint_format import TENSORS_FILE
from flodl_py._localsgd.lazy_array import PIECE_BYTES, LazyArray, flat_pieces, whole
from flodl_py._localsgd.snapshot import MODEL
from flodl_py._reduce.dtypes import BY_NAME
from flodl_py._training.checkpoint_files import CheckpointCodec
from flodl_py._training.spool import Spool
from flodl_py._training.state_codec import flatten, rebuild
from flodl_py.errors import ConfigError, ConnectionLostError
from tests.checkpoints.kit import Script, based
from tests.training.kit import fit


@pytest.fixture
def joined(runs):
    script = Script(based(), extra_state={"ema": nn.Linear(16, 16)}).join()
    fit(script.model, script.optimizer, next(iter(script.loader)))
    yield script
    list(script.run.epochs(0))


def pack(script):
    return script.run._driver.replica.perform(a.Pack(with_optimizer=True))


def test_each_array_is_read_once_and_in_order_and_only_while_the_script_waits(joined):
    codec, reads = CheckpointCodec(), []

    def watched(name, values):
        return LazyArray(
            values.dtype, values.shape, lambda: reads.append(name) or flat_pieces(values)
        )

    for sends_base in (True, False):
        snapshot = pack(joined)
        snapshot.arrays = {name: watched(name, each) for name, each in snapshot.arrays.items()}
        files = codec.encode(snapshot, Spool())
        assert reads == list(snapshot.arrays)
        reads.clear()
        assert len(files.describe()) == 4
        assert not reads
        assert (MODEL + "table" in files.spans) == sends_base
    joined.model.table.data += 1
    with pytest.raises(BaseWantedError):
        codec.encode(pack(joined), Spool())
    assert MODEL + "table" in codec.encode(pack(joined), Spool()).spans


def test_every_dtype_and_shape_comes_back_and_safetensors_reads_the_file(joined):
    snapshot, rng = pack(joined), np.random.default_rng(0)
    given = {
        f"{name}{shape}": rng.integers(2, size=shape).astype(dtype)
        for shape in [(), (0, 3), (3, 5)]
        for name, dtype in sorted(BY_NAME.items())
    }
    snapshot.arrays |= given
    files = CheckpointCodec().encode(snapshot, Spool())
    back = CheckpointCodec().decode(files.read, {}, "").arrays
    assert back.keys() == snapshot.arrays.keys()
    for name, values in snapshot.arrays.items():
        got, expected = whole(back[name]), np.asarray(whole(values))
        assert (got.dtype, got.shape, got.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    snapshot.arrays = {name: x for name, x in given.items() if not name.startswith("complex")}
    data = b"".join(map(bytes, CheckpointCodec().encode(snapshot, Spool()).read(TENSORS_FILE)))
    for name, tensor in safetensors.torch.load(data).items():
        assert tensor.float().tolist() == given[name].astype(np.float32).tolist()


def test_saving_and_reading_back_hold_only_a_few_pieces(joined):
    snapshot = pack(joined)
    snapshot.arrays["large"] = large = np.arange(16 * MIB, dtype=np.int32)
    tracemalloc.start()
    try:
        files = CheckpointCodec().encode(snapshot, Spool())
        files.describe()
        back = CheckpointCodec().decode(files.read, {}, "").arrays["large"]
        total = sum(int(piece.sum(dtype=np.int64)) for piece in flat_pieces(back))
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 4
    finally:
        tracemalloc.stop()
    assert total == large.sum(dtype=np.int64)


def test_a_large_tensor_is_not_copied_whole_and_stays_resizable():
    plain, arrays = torch.randn(1000, 600), {}
    tensors = {"plain": plain, "strided": plain.bfloat16().T, "wide": plain.view(-1, 2).T}
    tree = flatten(tensors, "x", arrays)
    assert arrays["x/plain"].ctypes.data == plain.data_ptr()
    for name in ("x/strided", "x/wide"):
        assert max(piece.nbytes for piece in flat_pieces(arrays[name])) <= PIECE_BYTES
    torch.testing.assert_close(rebuild(tree, arrays), tensors, rtol=0, atol=0)
    assert plain.untyped_storage().resizable()


def test_loading_never_holds_two_optimizers_or_two_averages(joined):
    snapshot, spool, ema = pack(joined), Spool(), joined.options["extra_state"]["ema"]
    expected = ema.weight.detach().clone()
    old = weakref.ref(joined.optimizer.state[joined.model[2].weight]["exp_avg"])
    alive, overwritten = [], []

    def stored(name, values):
        array = spool.array(spool.append([whole(values).tobytes()]), values.dtype, values.shape)

        def pieces():
            if name.startswith("optimizer"):
                alive.append(old() is not None)
            if name.endswith("ema/bias"):  # which is read after its weight
                overwritten.append(torch.equal(ema.weight, expected))
            return array.pieces()

        return LazyArray(values.dtype, values.shape, pieces)

    snapshot.arrays = {name: stored(name, each) for name, each in snapshot.arrays.items()}
    snapshot.header.replicated.windows += 1
    ema.weight.data.zero_()
    joined.run._driver.replica.perform(a.Unpack(snapshot, True, with_settings=False))
    assert alive and not any(alive)
    assert overwritten == [True]
    assert joined.optimizer.state[joined.model[2].weight]["exp_avg"].any()


def test_a_spool_on_a_full_disk_names_the_folder_and_stays_sound(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    spool, limits = Spool(), resource.getrlimit(resource.RLIMIT_FSIZE)
    spool.append([b"kept"])
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, limits[1]))
    try:
        with pytest.raises(ConfigError, match=f"under {tmp_path}: File too large.*set TMPDIR"):
            spool.append([bytes(MIB)] * 9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert spool.read(0, spool.append([b"!"]) + 1).tobytes() == b"kept!"
    assert not list(tmp_path.iterdir())


def test_a_connection_that_breaks_is_not_taken_for_a_full_disk():
    def fetched():
        yield b"a first piece"
        raise ConnectionLostError("The relay has gone.")

    with pytest.raises(ConnectionLostError):
        (spool := Spool()).append(fetched())
    assert spool.size == 0
