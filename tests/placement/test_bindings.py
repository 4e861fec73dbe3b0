import numpy as np
import pytest

from flodl_py.placement import (
    Alias,
    Binding,
    Checkpoint,
    Indices,
    Local,
    Omit,
    OnRank,
    PlacementError,
    Range,
    Recipe,
    Replicated,
    Shard,
    TensorLayout,
    load_bindings,
    place_bindings,
)

BANK = np.arange(4 * 6 * 8, dtype=np.float32).reshape(4, 6, 8)
PACKED = np.arange(4 * 16, dtype=np.uint32).reshape(4, 16)  # 4 x 256 trits
SCALES = np.arange(4 * 2, dtype=np.float32).reshape(4, 2)  # one for each 128


@pytest.fixture
def checkpoint(save):
    return Checkpoint(save({"bank": BANK, "packed": PACKED, "scales": SCALES}))


@pytest.fixture
def place(checkpoint):
    def place_one(source, layout, bank_members=False, **fields):
        bindings = [Binding("w", source, target="t", **fields)]
        return place_bindings(checkpoint, bindings, {"t": layout}, bank_members=bank_members)[0]

    return place_one


def assert_loads(checkpoint, binding, expected):
    assert binding.expected_bytes == expected.nbytes
    np.testing.assert_array_equal(load_bindings(checkpoint, [binding])["w"], expected, strict=True)


def test_a_compound_placement_cuts_every_axis(checkpoint, place, reads):
    layout = TensorLayout(BANK.shape, Shard(2, 1, 2), [Indices(0, [3, 1]), Range(1, 2, 5)])
    placed = place("bank", layout, expected_bytes=BANK.nbytes)
    assert layout.local_shape == (2, 3, 4)
    assert reads == []
    steps = Recipe.source("bank").select(Indices(0, [3, 1])).select(Range(1, 2, 5))
    assert placed.source == steps.select(Range(2, 4, 8))
    assert_loads(checkpoint, placed, BANK[[3, 1], 2:5, 4:])


def test_a_placement_applies_to_what_a_recipe_or_a_selection_makes(checkpoint, place):
    layout = TensorLayout((16, 4), Shard(0, 1, 2))
    assert_loads(checkpoint, place(Recipe.source("packed").transpose([1, 0]), layout), PACKED.T[8:])
    layout = TensorLayout((2, 16), Shard(0, 1, 2))
    assert_loads(checkpoint, place("packed", layout, selection=Range(0, 1, 3)), PACKED[2:3])


@pytest.mark.parametrize("placement", [Replicated(), Local()])
@pytest.mark.parametrize("source", ["bank", "elsewhere"])
def test_a_whole_placement_leaves_the_binding_alone(place, placement, source):
    assert place(source, TensorLayout(BANK.shape, placement)) == Binding("w", source, target="t")


@pytest.mark.parametrize("placement", [Range(1, 128, 256), Shard(1, 1, 2)])
def test_one_logical_layout_places_packed_weights_scales_and_aliases(checkpoint, placement):
    bindings = [
        Alias("tied", of="w"),
        Binding("w", "packed", target="fc", scales="s", biases="b"),
        Binding("s", "scales", target="fc"),
        Binding("b", "scales", target="fc"),
        Alias("tied twice", of="tied"),
    ]
    placed = place_bindings(checkpoint, bindings, {"fc": TensorLayout((4, 256), placement)})
    assert placed[0] == bindings[0]
    assert (placed[1].target, placed[1].scales, placed[1].biases) == ("fc", "s", "b")
    arrays = load_bindings(checkpoint, placed)
    np.testing.assert_array_equal(arrays["w"], PACKED[:, 8:])
    np.testing.assert_array_equal(arrays["s"], SCALES[:, 1:])
    assert arrays["tied twice"] is arrays["tied"] is arrays["w"]


@pytest.mark.parametrize(
    ("shape", "placement", "message"),
    [
        ((4, 256), Range(1, 8, 32), "256 logical positions in 16, so boundary 8"),
        ((4, 256), Range(1, 16, 40), "boundary 40"),
        ((4, 256), Indices(1, [0]), "indices cannot address"),
        ((4, 256), Shard(1, 0, 32), "does not split into 32"),
        ((4, 256, 2), Shard(2, 0, 2), "no axis 2"),
        ((4, 256, 2), Range(2, 0, 1), "no axis 2"),
        ((4, 256, 2), Indices(2, [0]), "no axis 2"),
        ((4, 256), Omit(), "only on the ranks that use it"),
        ((4, 256), OnRank(0), "only on the ranks that use it"),
    ],
)
def test_a_layout_that_storage_cannot_follow_is_refused(place, shape, placement, message):
    named = "model.safetensors: binding 'w' of tensor 'packed'"
    with pytest.raises(PlacementError, match=f"{named}: .*{message}"):
        place("packed", TensorLayout(shape, placement))


def test_indices_may_address_the_unpacked_axis_of_a_packed_weight(checkpoint, place):
    placed = place("packed", TensorLayout((4, 256), Indices(0, [2, 0])))
    assert_loads(checkpoint, placed, PACKED[[2, 0]])


@pytest.mark.parametrize(
    ("placement", "additional", "message"),
    [
        (Shard(0, 0, 3), [], "does not split"),
        (Local(), [Range(1, 0, 9)], "runs past"),
        (Shard(0, 0, 2), [Range(0, 0, 2)], "axis 0 is cut twice"),
        (Local(), Range(0, 0, 2), "list of placements"),
    ],
)
def test_an_invalid_layout_is_refused_when_it_is_made(placement, additional, message):
    with pytest.raises(PlacementError, match=message):
        TensorLayout((4, 8), placement, additional)


@pytest.mark.parametrize("experts", [Shard(0, 1, 2), Range(0, 2, 4), Indices(0, [3, 0])])
def test_a_bank_member_skips_only_the_member_axis(checkpoint, place, experts):
    member = Recipe.source("bank").select(Range(0, 3, 4))
    placed = place(member, TensorLayout(BANK.shape, Shard(1, 0, 2), [experts]), bank_members=True)
    assert_loads(checkpoint, placed, BANK[3:, :3])
    assert place(member, TensorLayout(BANK.shape, experts), bank_members=True).source == member


@pytest.mark.parametrize(("source", "message"), [("bank", "length 1"), ("elsewhere", "not in the")])
def test_a_bank_member_must_be_stored_and_already_cut(place, source, message):
    with pytest.raises(PlacementError, match=message):
        place(source, TensorLayout(BANK.shape, Shard(1, 0, 2)), bank_members=True)


def test_a_tensor_of_another_checkpoint_is_placed_by_the_layout_alone(place, save):
    layout = TensorLayout(BANK.shape, Shard(1, 2, 3))
    placed = place("elsewhere", layout, expected_bytes=BANK.nbytes)
    assert (placed.source, placed.selection, placed.target) == ("elsewhere", Range(1, 4, 6), "t")
    assert_loads(save({"elsewhere": BANK}, "other.safetensors"), placed, BANK[:, 4:])
    assert place("elsewhere", layout, scales="s").scales == "s"


@pytest.mark.parametrize(
    ("layout", "fields", "message"),
    [
        (TensorLayout((4, 6), Shard(0, 0, 2), [Shard(1, 0, 2)]), {}, "compound"),
        (TensorLayout((4, 6), Shard(0, 0, 2)), {"selection": Range(1, 0, 6)}, "compound"),
        (TensorLayout((4, 6), Shard(0, 0, 2)), {"expected_bytes": 7}, "not a whole number"),
        (TensorLayout((4, 0), Shard(0, 0, 2)), {"expected_bytes": 8}, "not a whole number"),
    ],
)
def test_what_the_layout_alone_cannot_place_is_refused(place, layout, fields, message):
    with pytest.raises(PlacementError, match=f"'elsewhere': .*{message}"):
        place("elsewhere", layout, **fields)


@pytest.mark.parametrize(("target", "message"), [(None, "no `target`"), ("x", "its target 'x'")])
def test_a_binding_needs_a_target_in_the_layout(checkpoint, target, message):
    with pytest.raises(PlacementError, match=f"binding 'w'.*{message}"):
        place_bindings(checkpoint, [Binding("w", "bank", target=target)], {})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: [Binding("ok", "bank")], "'ok' is bound twice"),
        (lambda: [Binding("w", "absent")], "tensor 'absent' is not in the checkpoint"),
        (lambda: [Binding("w", "scales", expected_bytes=16)], "expected 16 bytes.*takes 32"),
        (lambda: [Binding("w", "scales", expected_bytes=-1)], "0 or more"),
        (lambda: [Binding("w", "packed", scales="s")], "companion 's'"),
        (lambda: [Binding("w", "packed", biases="ok")], "biases but no scales"),
        (lambda: [Alias("a", of="b")], "'b', which is not bound"),
        (lambda: [Alias("a", of="b"), Alias("b", of="a")], "circle"),
        (lambda: ["bank"], "expected a Binding"),
    ],
)
def test_bad_bindings_are_refused_before_any_read(checkpoint, reads, build, message):
    with pytest.raises(PlacementError, match=message):
        load_bindings(checkpoint, [Binding("ok", "bank"), *build()])
    assert reads == []
