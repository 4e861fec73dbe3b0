import errno
import mmap
import os
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from flodl_py.placement import (
    Checkpoint,
    CheckpointError,
    CoverageError,
    Indices,
    Omit,
    OnRank,
    PlacementError,
    PlacementPlan,
    Range,
    Replicated,
    Shard,
    _reader,
    load,
)

EVERYTHING = PlacementPlan(0, 1, default=Replicated())


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


@pytest.mark.parametrize(
    ("fixture", "spelling"),
    [
        ("model", str),
        ("model", lambda file: file.parent),
        ("model", Checkpoint),
        ("indexed", str),
        ("indexed", lambda folder: folder / "model.safetensors.index.json"),
    ],
)
def test_a_rank_gets_its_parts_from_every_form_of_checkpoint(request, tensors, fixture, spelling):
    plan = PlacementPlan(rank=1, world_size=2)
    plan.add("wte.weight", Shard(axis=1, index=1, parts=2), expected_shape=(8, 6))
    plan.add("h.0.mlp.weight", OnRank(0))
    plan.add("h.1.mlp.weight", Indices(0, [3, 0]))
    plan.add("ln.bias", Range(0, 1, 4))
    arrays = load(spelling(request.getfixturevalue(fixture)), plan)
    expected = {
        "wte.weight": tensors["wte.weight"][:, 3:],
        "h.1.mlp.weight": tensors["h.1.mlp.weight"][[3, 0]],
        "ln.bias": tensors["ln.bias"][1:4],
    }
    assert_same(arrays, expected)
    assert all(
        a.flags.owndata and a.flags.writeable and a.flags.c_contiguous for a in arrays.values()
    )


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    ],
)
def test_every_bit_of_every_dtype_survives(save, dtype):
    noise = np.random.default_rng(0).bytes(64 * 32 * np.dtype(dtype).itemsize)
    tensor = np.frombuffer(noise, dtype).reshape(64, 32)
    part = load(save({"w": tensor}), PlacementPlan(1, 2, Shard(1, 1, 2)))["w"]
    assert part.dtype == dtype
    assert part.tobytes() == tensor.view(f"u{tensor.itemsize}")[:, 16:].tobytes()


def test_scalars_empty_tensors_and_metadata_load(save):
    tensors = {"step": np.array(7), "none": np.zeros((0, 3), np.float32), "größe": np.ones(1)}
    assert_same(load(save(tensors, metadata={"run": "a"}), EVERYTHING), tensors)
    assert load(save({}), EVERYTHING) == {}


def test_a_packed_layer_split_with_its_scales_gives_the_same_product(save):
    rng = np.random.default_rng(0)
    packed = rng.integers(0, 2**32, (4, 16), dtype=np.uint32)
    scales, x = rng.random((4, 2)), rng.random(256)
    path = save({"fc.weight": packed, "fc.scales": scales})

    def product(packed, scales, x):
        codes = (packed[..., None] >> np.arange(0, 32, 2) & 3).reshape(len(packed), -1)
        return np.array([0, 1, -1, 0])[codes] * scales.repeat(128, axis=1) @ x

    total = 0
    for rank, x_part in enumerate(np.split(x, 2)):
        plan = PlacementPlan(rank, 2)
        plan.add_quantized("fc", Shard(1, rank, 2))
        arrays = load(path, plan)
        total += product(arrays["fc.weight"], arrays["fc.scales"], x_part)
    np.testing.assert_allclose(total, product(packed, scales, x))


@pytest.mark.parametrize("name", ["wte.weight", "ln.bias", "h.1.mlp.weight"])
def test_a_misfit_names_file_and_tensor_before_anything_is_read(model, reads, name):
    plan = PlacementPlan(0, 5, default=Replicated())
    plan.add(name, Shard(0, 0, 5))
    with pytest.raises(PlacementError, match=f"model.safetensors: tensor '{name}': .*5 equal"):
        load(model, plan)
    assert reads == []


def test_coverage_is_checked_before_anything_is_read(model, reads):
    plan = PlacementPlan(0, 1)
    plan.add_pattern("*.weight", Replicated())
    plan.add("head", Replicated())
    with pytest.raises(CoverageError, match=r"model.safetensors: .*'head'.*'ln.bias'"):
        load(model, plan)
    assert reads == []


def test_the_shape_of_another_ranks_tensor_is_checked_too(model):
    plan = PlacementPlan(0, 2, default=Omit())
    plan.add("ln.bias", OnRank(1), expected_shape=(7,))
    with pytest.raises(PlacementError, match=r"'ln.bias'.*\(7,\)"):
        load(model, plan)


def test_a_host_needs_only_the_shards_that_it_reads(indexed):
    (indexed / "layers.safetensors").unlink()
    plan = PlacementPlan(0, 2, default=Replicated())
    plan.add_pattern("h.*", OnRank(1))
    assert load(indexed, plan).keys() == {"wte.weight", "ln.bias"}


def test_a_path_in_place_of_a_plan_is_explained(model):
    with pytest.raises(PlacementError, match="read_plan"):
        load(model, "plan.toml")


@pytest.mark.parametrize("threaded_from", [1, 1 << 20])
def test_a_file_replaced_after_its_header_was_read_is_refused(
    model, save, monkeypatch, threaded_from
):
    monkeypatch.setattr(_reader, "MIN_THREADED_BYTES", threaded_from)
    checkpoint = Checkpoint(model)
    save({"other": np.zeros(999)}, "new").replace(model)
    with pytest.raises(CheckpointError, match=r"model.safetensors: changed before tensor '"):
        load(checkpoint, EVERYTHING)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("flodl-read")]


def test_a_failing_disk_names_file_and_tensor(model, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(CheckpointError, match=r"model.safetensors: .*output error.*tensor '"):
        load(model, EVERYTHING)


def test_a_file_system_without_mmap_and_with_short_reads_works(model, tensors, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    preadv = os.preadv
    monkeypatch.setattr(mmap, "mmap", refuse)
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:5]], at))
    plan = PlacementPlan(0, 1, default=Omit())
    plan.add("wte.weight", Range(1, 2, 5))
    assert_same(load(model, plan), {"wte.weight": tensors["wte.weight"][:, 2:5]})


@pytest.mark.parametrize("seed", range(8))
def test_any_part_read_by_any_route_matches_numpy(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    shapes = [rng.integers(1, 8, rng.integers(1, 5)) for _ in range(10)]
    tensors = {str(i): rng.integers(0, 2**16, s, dtype=np.uint16) for i, s in enumerate(shapes)}
    save_file(tensors, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(tmp_path)
    window = _reader._window

    def bounded_window(fd, offset, nbytes):
        assert nbytes <= _reader.WINDOW_BYTES
        return window(fd, offset, nbytes)

    monkeypatch.setattr(_reader, "_window", bounded_window)
    for name in list(tensors) * 15:
        for limit in ("WINDOW_BYTES", "LONG_RUN_BYTES", "PIECE_BYTES", "MIN_THREADED_BYTES"):
            monkeypatch.setattr(_reader, limit, 2 ** int(rng.integers(1, 11)))
        expected, part = tensors[name], _reader.TensorPart.whole(checkpoint[name])
        for axis in rng.integers(0, expected.ndim, rng.integers(0, 4)):
            length = expected.shape[axis]
            start, end = sorted(rng.choice(length + 1, 2, replace=False).tolist())
            scattered = rng.permutation(length)[start:end].tolist()
            positions = scattered if rng.random() < 0.5 else range(start, end)
            expected, part = expected.take(positions, axis), part.take(axis, positions)
        np.testing.assert_array_equal(part.read(), expected, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_runs_are_read_without_touching_their_neighbours(save, monkeypatch, axis):
    path = save({"w": np.zeros((4, 4 * _reader.LONG_RUN_BYTES), np.uint8)})
    counts, preadv = [], os.preadv

    def counted(*arguments):
        counts.append(count := preadv(*arguments))
        return count

    monkeypatch.setattr(os, "preadv", counted)
    monkeypatch.delattr(_reader, "_window")
    part = load(path, PlacementPlan(1, 4, Shard(axis, 1, 4)))["w"]
    assert sum(counts) == part.nbytes


def test_a_part_of_whole_huge_pages_is_an_ordinary_array(save):
    tensor = np.arange(_reader.HUGE_PAGE_BYTES // 2, dtype=np.uint32).reshape(1024, -1)
    part = load(save({"w": tensor}), PlacementPlan(1, 2, Shard(1, 1, 2)))["w"]
    part += 1
    assert part.flags.c_contiguous
    np.testing.assert_array_equal(part, tensor[:, 512:] + 1, strict=True)


def test_loading_does_not_import_torch(model):
    script = (
        "import sys; from flodl_py.placement import *;"
        "load(sys.argv[1], PlacementPlan(0, 1, Replicated())); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, model]) == b"False\n"
