import json
import os
import random
import re

import numpy as np
import pytest
from safetensors import deserialize

from flodl_py.placement import Checkpoint, CheckpointError, Omit, PlacementPlan, Replicated, load

EVERYTHING = PlacementPlan(0, 1, default=Replicated())
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 352824413\n"


def file_with(header, data=b""):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(header).to_bytes(8, "little") + header + data


def entry(dtype="U8", shape=(4,), data_offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": data_offsets}


DAMAGED = {
    "Git LFS pointer.*git lfs pull": LFS_POINTER,
    "cut off after 0 bytes": b"",
    "torch.save": b"PK\x03\x04" + bytes(60),
    "GGUF": b"GGUF\x03" + bytes(60),
    "web page": b"\n<!DOCTYPE html><html>",
    "not a safetensors file": file_with([]),
    "header is damaged": file_with(b'{"\xff": 1}'),
    "damaged": file_with(b'{"w":' + b"[" * 100_000),
    "tensor 'w' has a damaged entry": file_with({"w": entry(shape=[-4])}, bytes(4)),
    "tensor 'w' has a damaged entry.*64": file_with({"w": entry(shape=[4] + [1] * 64)}, bytes(4)),
    "tensor 'w' has 4 bytes.*takes 16": file_with({"w": entry("F32")}, bytes(4)),
    "tensor 'w' lies at bytes 0:4": file_with({"v": entry(), "w": entry()}, bytes(4)),
    "tensor 'w' lies at bytes 2:6": file_with({"w": entry(data_offsets=(2, 6))}, bytes(6)),
    "tensor 'w' has the impossible shape": file_with({"w": entry("F64", (0, 2**62), (0, 0))}),
    "its tensors end at": file_with({"w": entry()}, bytes(5)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, message):
    (tmp_path / "model.safetensors").write_bytes(DAMAGED[message])
    with pytest.raises(CheckpointError, match=f"model.safetensors: .*{message}"):
        load(tmp_path, EVERYTHING)


def test_a_file_cut_anywhere_names_the_first_tensor_lost(model):
    stored = list(Checkpoint(model).values())
    for length in reversed(range(model.stat().st_size)):
        os.truncate(model, length)
        hit = [t.name for t in stored if t.offset <= length < t.offset + t.nbytes]
        where = f" in tensor '{hit[0]}'" if hit else ""
        with pytest.raises(CheckpointError, match=f"model.safetensors: is cut off{where}"):
            load(model, EVERYTHING)


def test_an_unreadable_dtype_fails_only_ranks_that_need_it(tmp_path):
    header = {"fp4": entry("F4", (8,)), "w": entry(data_offsets=(4, 8))}
    (tmp_path / "model.safetensors").write_bytes(file_with(header, bytes(range(8))))
    plan = PlacementPlan(0, 1, default=Replicated())
    with pytest.raises(CheckpointError, match="tensor 'fp4' has dtype 'F4'"):
        load(tmp_path, plan)
    plan.add("fp4", Omit())
    assert load(tmp_path, plan)["w"].tolist() == [4, 5, 6, 7]


def test_paths_that_are_no_checkpoint_are_explained(tmp_path, save):
    save({}, "part-1.safetensors")
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path, r"holds neither model.safetensors nor .*'part-1.safetensors'"),
        (tmp_path / "absent", "absent: cannot be read: No such file"),
        (tmp_path / ("x" * 300), "too long"),
        (tmp_path / "pipe", "is a pipe"),
        ("a\0b", "expected a path"),
        (None, "expected a path"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(path, EVERYTHING)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "No such file"),
        (lambda shard: shard.write_bytes(LFS_POINTER), "Git LFS pointer"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "cut off"),
        (lambda shard: shard.write_bytes(file_with({})), "has no"),
    ],
)
def test_a_bad_shard_is_named_with_a_tensor_before_any_read(indexed, reads, damage, message):
    damage(indexed / "layers.safetensors")
    with pytest.raises(CheckpointError, match=f"layers.safetensors: .*{message}.*tensor 'h."):
        load(indexed, EVERYTHING)
    assert reads == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "Git LFS pointer"),
        (b'{"weight_map": {"w": "a', "not a safetensors index"),
        (b'{"model_type": "gpt2"}', "weight_map"),
        (b'{"weight_map": {"w": 1}}', "Expected `str`"),
        (b'{"weight_map": {"w": "../other.safetensors"}}', "tensor 'w' .*not in the index's"),
        (b'{"weight_map": {"w": "/other.safetensors"}}', "tensor 'w' .*not in the index's"),
    ],
)
def test_a_bad_index_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / INDEX).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{INDEX}: .*{message}"):
        load(tmp_path, EVERYTHING)


def test_an_index_with_a_bom_and_linked_shards_loads(indexed, tensors):
    snapshot = indexed / "snapshot"
    snapshot.mkdir()
    (snapshot / INDEX).write_text((indexed / INDEX).read_text(), "utf-8-sig")
    for shard in indexed.glob("*.safetensors"):
        (snapshot / shard.name).symlink_to(shard)
    assert load(snapshot, EVERYTHING).keys() == tensors.keys()


@pytest.mark.parametrize("seed", range(4))
def test_a_fuzzed_header_is_refused_or_read_as_safetensors_reads_it(save, tmp_path, seed):
    rng = random.Random(seed)
    original = save({"a": np.arange(6.0).reshape(2, 3), "b": np.arange(4, dtype="u2")}).read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    splices = [
        b"",
        b"0",
        b"1",
        b"-",
        b"9" * 20,
        b"[",
        b"]",
        b"{}",
        b'"',
        b",",
        b" ",
        b"null",
        b"\xff",
    ]
    accepted = 0
    for attempt in range(400):
        header = bytearray(original[8:end])
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(header))
            header[at : at + rng.randint(0, 2)] = rng.choice([*splices, rng.randbytes(1)])
        content = file_with(bytes(header), original[end:])
        if attempt % 10 == 0:
            content = rng.randbytes(1) + content[1:]
        (path := tmp_path / f"{attempt}.safetensors").write_bytes(content)
        try:
            arrays = load(path, EVERYTHING)
        except CheckpointError as error:
            assert str(error).startswith(str(path)) and str(error).isprintable()
            continue
        accepted += 1
        # "-0" is valid JSON for zero, but safetensors reads it as a float.
        content = file_with(re.sub(rb"([\[,])-0", rb"\g<1>0", header), original[end:])
        theirs = {name: (t["shape"], bytes(t["data"])) for name, t in deserialize(content)}
        assert {name: (list(a.shape), a.tobytes()) for name, a in arrays.items()} == theirs
    assert 0 < accepted < 400
