import hashlib
import json
from pathlib import Path

import pytest

from tsubu_export.errors import ReleaseError
from tsubu_export.model.dit import SMALL
from tsubu_export.release.buckets import read_buckets, squarest
from tsubu_export.release.integrity import check_hashes
from tsubu_export.release.metadata import check_model_spec, read_channels

PATH = Path("metadata.json")
SIZES = ((512, 512), (640, 384), (416, 608))  # no twins, so a swap shows
PAIRS = [[w, h] for w, h in SIZES]
DOUBLED = [[2 * w, 2 * h] for w, h in SIZES]
IDS = [f"p{w}x{h}" for w, h in DOUBLED]


@pytest.mark.parametrize(
    "metadata",
    [
        {"buckets": PAIRS},
        {"config": {"data": {"bucket_sizes": PAIRS, "bucket_counts": [64, 32], "num_buckets": 3}}},
        {"buckets": [{"id": 7, "height": h, "width": w, "count": 64, "latent_width": 32} for w, h in SIZES]},
        {"dataset": {"bucket_spec": {"version": 1, "items": [{"h": h, "w": w} for w, h in SIZES]}}},
        {"buckets": [{"bucket_id": 1, "target_width": w, "target_height": h} for w, h in SIZES]},
        {"buckets": [{"id": 1, "size": pair, "latent_size": [32, 32]} for pair in PAIRS]},
        {"buckets": [[number, w, h] for number, (w, h) in enumerate(SIZES)]},
        {"buckets": [f"{w}x{h}" for w, h in SIZES]},
        {"buckets": "512x512, 640x384, 416x608"},
        {"bucket_counts": {f"{w}x{h}": 1000 for w, h in SIZES}},
        {"buckets": {f"{w / h:.2f}": [w, h] for w, h in SIZES}},
        {"buckets": {f"b{w}": {"width": w, "height": h} for w, h in SIZES}},
        {"buckets": {"widths": [w for w, _ in SIZES], "heights": [h for _, h in SIZES]}},
        {"buckets_hw": [[h, w] for w, h in SIZES]},
        {"bucket_order": ["height", "width"], "buckets": [[h, w] for w, h in SIZES]},
        {"validation_buckets": PAIRS[:1], "train_buckets": PAIRS, "betas": [0.9, 0.999]},
        {"sources": [{"name": "a"}], "data": {"supported_resolutions": PAIRS}},
        {"data": {"shapes": PAIRS}},
        {"buckets": [{"bucket_id": name, "size": pair} for name, pair in zip(IDS, PAIRS, strict=True)]},
        {"buckets": [{"proto_size": big, "size": pair} for big, pair in zip(DOUBLED, PAIRS, strict=True)]},
        {"buckets": [{"bucket_id": name, "count": 9} for name in IDS]},
        {"buckets": dict(zip(IDS, PAIRS, strict=True))},
        {"bucket_counts": dict.fromkeys(IDS, 9)},
        {"bucket_counts": dict.fromkeys(IDS, 9), "preview_sizes": [[512, 512]]},
        {"proto_buckets_1024": [*DOUBLED, [512, 2048]], "resolutions": PAIRS},
        {"bucket_counts": dict.fromkeys(IDS, 9), "validation_buckets": PAIRS[:2]},
        {"bucket_counts": dict.fromkeys(IDS, 9), "eval": {"resolutions": [[512, 512], [576, 448], [448, 576]]}},
        {"proto_buckets_1024": DOUBLED},
        {"proto_buckets_1024": DOUBLED, "buckets": PAIRS},
        {"buckets": [*PAIRS, [1024, 1024], [128, 128]]},
    ],
)
def test_buckets_are_found_in_any_layout(metadata):
    assert read_buckets(metadata, ((128, 128),), PATH).sizes == SIZES


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"buckets": 19},
        {"latent_buckets": [[32, 32]]},
        {"buckets": [[512, 512], [500, 500]]},
        {"a_buckets": PAIRS[:2], "b_buckets": PAIRS[::2]},
        {"buckets": PAIRS[1:]},
        {"buckets": DOUBLED[1:]},
    ],
)
def test_typed_sizes_stand_in_for_a_list_that_cant_be_read(metadata):
    with pytest.raises(ReleaseError, match="--buckets 512x512"):
        read_buckets(metadata, None, PATH)
    assert read_buckets(metadata, SIZES, PATH).sizes == SIZES
    with pytest.raises(ReleaseError, match="multiples of 32"):
        read_buckets(metadata, ((500, 500),), PATH)


def test_the_default_bucket_is_512_or_the_squarest():
    assert squarest(((256, 256), (512, 512), (1024, 1024))) == (512, 512)
    assert squarest(((640, 384), (160, 128))) == (160, 128)


@pytest.mark.parametrize(
    "document",
    [
        {"mean": [1, 2.5]},
        {"mean": [[[[1]], [[2.5]]]]},
        {"objective": {"mean": [1, 2.5]}},
        {"mean": {"values": [1, 2.5], "dtype": "float32"}},
    ],
)
def test_channel_values_are_flattened(document):
    assert read_channels(document, "mean", 2, PATH) == (1.0, 2.5)


@pytest.mark.parametrize("value", [None, [1], [1, float("nan")], [1, 10**400], [1, "2"], {"a": [1, 2], "b": [3, 4]}])
def test_unusable_channel_values_are_refused(value):
    with pytest.raises(ReleaseError, match="mean"):
        read_channels({"mean": value}, "mean", 2, PATH)


def test_model_spec_is_checked_where_it_is_recognised():
    stated = {"name": "small", "dim": 512, "depth": 16, "num_input_blocks": 6, "ffn_dim": 1536, "time_dim": 256}
    assert check_model_spec({"model_spec": stated}, SMALL, PATH) == ["dim", "depth", "num_input_blocks", "ffn_dim"]
    for field, value in {"num_heads": 16, "middle_depth": 5, "depth": 17, "rope_theta": 100}.items():
        with pytest.raises(ReleaseError, match=f"{field} = {value}"):
            check_model_spec({"model_spec": {field: value}}, SMALL, PATH)


OTHER = "ab" * 32
LISTINGS = [
    lambda h: {"ema.safetensors": h, "optimizer.pt": OTHER},
    lambda h: {"algorithm": "sha256", "files": {"ema.safetensors": {"sha256": h.upper(), "size": 7}}},
    lambda h: {"sha256": {"ema.safetensors": f"sha256:{h}", "model.safetensors": OTHER}},
    lambda h: {"files": [{"path": "./ema.safetensors", "hash": h}, {"path": "state.pt", "hash": OTHER}]},
    lambda h: [{"name": "ema.safetensors", "checksum": {"algorithm": "sha256", "value": h}}],
    lambda h: [{"artifact": "ema.safetensors", "sha256": h}],
    lambda h: {"snapshots/snapshot-2/ema.safetensors": h, "snapshots/snapshot-1/ema.safetensors": OTHER},
    lambda h: {"snapshot-2": {"ema.safetensors": h}, "snapshot-1": {"ema.safetensors": OTHER}},
    lambda h: {"runs\\tmp\\ema.safetensors": h},
    lambda h: {"ema_sha256": h, "config_sha256": OTHER},
    lambda h: {"sha256": h},
    lambda h: {"weights_sha256": h},
    lambda h: {"ema.safetensors": {"sha256_hex": h}},
    lambda h: [["ema.safetensors", h], ["state.pt", OTHER]],
    lambda h: [f"{h}  ema.safetensors"],
    lambda h: {h: "ema.safetensors"},
]


@pytest.mark.parametrize("listing", LISTINGS)
def test_hashes_are_found_in_any_layout_and_a_mismatch_is_refused(listing, tmp_path):
    weights, path = tmp_path / "snapshots/snapshot-2/ema.safetensors", tmp_path / "integrity.json"
    digest = hashlib.sha256(b"weights").hexdigest()
    path.write_text(json.dumps(listing(digest)), encoding="utf-8-sig")
    assert check_hashes(path, {weights: digest}) == [weights]
    with pytest.raises(ReleaseError, match="fails its hash"):
        check_hashes(path, {weights: hashlib.sha256(b"other weights").hexdigest()})
