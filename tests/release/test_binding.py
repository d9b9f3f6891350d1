import json
import math
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.release.namings import rename, schemes, shapes_of, stored_shapes
from tsubu_export.errors import ReleaseError
from tsubu_export.model.dit import BASE, SMALL, DiTSpec
from tsubu_export.release.binding import bind

SPECS = [
    SMALL,
    BASE,
    DiTSpec(64, 2, 2, 1, 192, 192, text_width=48),  # the final head has the final modulation's shape
    DiTSpec(256, 4, 2, 2, 512, 512, text_width=256),  # FFN outputs have the skips' shape; most of the top is [d, d]
    DiTSpec(448, 7, 1, 1, 672, 448, text_width=896),  # FFN inputs have QKV's shape
    DiTSpec(128, 1, 3, 3, 384, 256, adapter_depth=1, text_width=128),  # every norm has one size
]
SETTINGS = settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])


def draft_of(message):
    return json.loads(Path(re.search(r"each list of (.+\.json)", str(message))[1]).read_text())


def bind_answering(spec, names):
    """Plays a user who knows the truth and answers each draft. Returns the binding and the rounds it took."""
    key_map = {}
    for rounds in range(4):
        try:
            binding = bind(stored_shapes(spec, names), spec.text_width, key_map)
            if not binding.open_roles:
                return binding, rounds
            draft = draft_of(binding.ask())
        except ReleaseError as error:
            draft = draft_of(error)
        assert all(names[role] in answer for role, answer in draft.items())
        key_map = {role: names[role] for role in draft}
    pytest.fail("the drafts never settled the binding")


@pytest.mark.parametrize(("spec", "tensors", "parameters"), [(SMALL, 300, 86_437_248), (BASE, 364, 164_224_128)])
def test_the_real_sizes_have_the_cards_parameter_counts(spec, tensors, parameters):
    binding = bind(shapes_of(spec), 1024, {})
    assert binding.spec == spec
    assert binding.names == {role: role for role in shapes_of(spec)}
    assert (len(binding.names), sum(map(math.prod, shapes_of(binding.spec).values()))) == (tensors, parameters)


@SETTINGS
@given(st.sampled_from(SPECS), schemes(), st.sampled_from([(9, -1), (1, 9, -1), (-1,)]))
def test_meaningful_names_bind_unaided(spec, scheme, offset):
    names = rename(spec, **scheme)
    shapes = stored_shapes(spec, names)
    for role in [role for role in names if role.endswith("offset")]:
        shapes[names[role]] = (*offset[:-1], 9 * spec.width // math.prod(offset[:-1]))
    binding = bind(dict(sorted(shapes.items())), spec.text_width, {})
    assert (binding.spec, binding.names, binding.open_roles) == (spec, names, {})


@SETTINGS
@given(st.sampled_from(SPECS), schemes(opaque=True))
def test_meaningless_names_bind_rightly_or_are_asked_about(spec, scheme):
    names = rename(spec, **scheme)
    assert bind_answering(spec, names)[0].names == names


@pytest.mark.parametrize(
    ("scheme", "question"),
    [
        ({"query_output": ["a", "b"]}, "input_blocks.0.cross_attention.query.weight"),
        ({"query_output": ["fc2", "fc1"]}, "input_blocks.0.cross_attention.query.weight"),
        ({"norms": ["p2", "p1"]}, "text_conditioner.blocks.0.attention_norm.weight"),
        ({"mlp": ["b", "a"]}, "text_conditioner.global_mlp.0.weight"),
        ({"lists": ["b", "c", "a"], "skips": ["skips.{index}"]}, "input_blocks.0.modulation_offset"),
    ],
)
def test_two_readings_are_left_open_and_one_answer_serves_every_block(scheme, question):
    names = rename(SMALL, **scheme)
    draft = draft_of(bind(stored_shapes(SMALL, names), 1024, {}).ask())
    assert len(draft[question]) == 2
    answered = bind(stored_shapes(SMALL, names), 1024, draft | {question: names[question]})
    assert answered.names == names


def test_sizes_and_the_tree_decide_without_words():
    names = rename(SMALL, lists=["b", "c", "a"], self=["attn2"], cross=["attn1"], ffn=["z"], ffn_layers=["y", "x"])
    assert bind(stored_shapes(SMALL, names), 1024, {}).names == names


def test_sizes_outrank_list_names_that_contradict_them():
    names = rename(SMALL, lists=["mid", "down", "up"])
    assert bind(stored_shapes(SMALL, names), 1024, {}).names == names


@pytest.mark.parametrize("skips", ["{block}.skip_proj", "{block}.1", "skips.{index}.0"])
@pytest.mark.parametrize("spec", SPECS)
def test_blocks_in_inner_lists_bind(spec, skips):
    names = rename(spec, wrapper=["0."], skips=[skips])
    binding = bind(stored_shapes(spec, names), spec.text_width, {})
    assert (binding.names, binding.open_roles) == (names, {})


def test_a_full_key_map_opens_names_with_no_structure():
    numbers = random.Random(0).sample(range(300), 300)
    names = {role: f"t{number}" for role, number in zip(shapes_of(SMALL), numbers, strict=True)}
    binding, rounds = bind_answering(SMALL, names)
    assert (binding.names, rounds) == (names, 1)
    for missing in ("final_head.weight", "middle_blocks.2.feed_forward.output.bias"):
        partial = {role: name for role, name in names.items() if role != missing}
        assert bind(stored_shapes(SMALL, names), 1024, partial).names == names


@pytest.mark.parametrize("output", ["middle_blocks.1.cross_attention.output", "input_blocks.0.cross_attention.query"])
def test_a_key_map_overrides_the_names_only_where_it_says(output):
    query = "middle_blocks.1.cross_attention.query"
    names = bind(shapes_of(SMALL), 1024, {f"{query}.weight": f"{output}.weight"}).names
    moved = {role: name for role, name in names.items() if role != name}
    assert moved == {
        f"{a}.{end}": f"{b}.{end}" for a, b in [(query, output), (output, query)] for end in ("weight", "bias")
    }


@pytest.mark.parametrize(
    ("key_map", "message"),
    [
        ({"head.weight": "final_head.weight"}, "not a role"),
        ({"final_head.weight": "head"}, "no tensor 'head'"),
        ({"final_head.weight": None}, "no tensor None"),
        ({"final_head.weight": "final_modulation.weight"}, r"needs \[128, 512\]"),
        (dict.fromkeys(["patch_embed.bias", "time_conditioner.mlp.0.bias"], "patch_embed.bias"), "two roles"),
        (
            {"patch_embed.weight": "patch_embed.weight", "patch_embed.bias": "time_conditioner.mlp.0.bias"},
            "whose bias is patch_embed.bias",
        ),
        ({"ignore": "x"}, "must be a list"),
    ],
)
def test_a_bad_key_map_is_explained(key_map, message):
    with pytest.raises(ReleaseError, match=message):
        bind(shapes_of(SMALL), 1024, key_map)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("middle_blocks.2.feed_forward.input.bias", "middle_blocks.2.feed_forward.input.weight"),
        ("input_blocks.3.cross_attention.query.", "input_blocks.3 lacks cross_attention.query"),
        ("output_blocks.4.modulation_offset", "output_blocks.4 lacks modulation_offset"),
        ("output_blocks.0.skip_proj.", "output_blocks.0"),
        ("middle_blocks.0.", "gaps"),
        ("middle_blocks.2.", "gaps"),
        ("input_blocks.5.", "lost a block.* 5 in input_blocks"),
        ("final_head.", "final_head.weight"),
        ("text_conditioner.output_norm.", "output_norm"),
    ],
)
def test_a_lost_tensor_is_named(lost, message):
    with pytest.raises(ReleaseError, match=message):
        bind({name: shape for name, shape in shapes_of(SMALL).items() if not name.startswith(lost)}, 1024, {})


@pytest.mark.parametrize(
    "extra",
    [{"pos_embed": (1, 256, 512)}, {"final_norm.weight": (512,)}, {"pool.weight": (512, 512), "pool.bias": (512,)}],
)
def test_an_extra_tensor_is_named_and_can_be_ignored(extra):
    shapes, name = shapes_of(SMALL) | extra, next(iter(extra))
    with pytest.raises(ReleaseError, match=name):
        bind(shapes, 1024, {})
    assert bind(shapes, 1024, {"ignore": [name[:7].split(".")[0] + "*"]}).ignored.keys() == extra.keys()


def test_an_unmerged_lora_is_not_something_to_ignore():
    lora = {f"input_blocks.0.self_attention.qkv.lora_{n}.weight": s for n, s in (("A", (4, 512)), ("B", (1536, 4)))}
    with pytest.raises(ReleaseError, match=r"unmerged LoRA.*Merge it into a copy") as refusal:
        bind(shapes_of(SMALL) | lora, 1024, {})
    assert "ignore" not in str(refusal.value)


def test_an_encoder_of_another_width_is_refused():
    with pytest.raises(ReleaseError, match="text_conditioner"):
        bind(shapes_of(replace(SMALL, text_width=768)), 1024, {})
