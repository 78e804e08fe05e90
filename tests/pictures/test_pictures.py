"""The page of a plan, and the pictures of meshes, tensors and schedules."""

import itertools
import json
import re
from html import unescape

import jax
import numpy as np
import pytest

import meshpar as mp
from meshpar.layout.dist_attr import holders
from report_models import DP_TP, layered_plan, line_of, mlp_loss, shaped


def cells(thing, name):
    return re.findall(rf'<td class="{name}[^>]*>(.*?)</td>', thing._repr_html_())


def words(html):
    return unescape(" ".join(re.sub(r"<style>.*?</style>|<[^>]*>", " ", html).split()))


def tensor(mesh, spec, *shape):
    return mp.jit(lambda x: x, mesh, specs={"x": spec}).plan(shaped(*shape))


def test_a_mesh_shows_its_ranks_in_order():
    assert cells(mp.ProcessMesh([[[3, 1], [0, 2]], [[7, 5], [4, 6]]]), "rank") == list("31027546")
    assert cells(DP_TP[1], "rank") == list("4567")


@pytest.mark.filterwarnings("ignore:No annotation reaches")
@pytest.mark.parametrize("spec", [[None, None, None], ["c", None, "a"], [("c", "a"), "b", None], ["b", "c", "a"]])
def test_tiles_name_the_ranks_that_jax_gives_them_to(spec):
    mesh = mp.ProcessMesh(np.array([5, 2, 7, 0, 1, 4, 3, 6]).reshape(2, 2, 2), ["a", "b", "c"])
    plan = tensor(mesh, spec, 4, 4, 4)
    (ranks,) = holders(plan.inputs[0])
    for device, index in plan.shardings[0].devices_indices_map((4, 4, 4)).items():
        piece = tuple((part.start or 0) * count // 4 for part, count in zip(index, ranks.shape))
        assert jax.devices().index(device) in ranks[piece]
    assert len(cells(plan.tensors["x"], "tile")) == ranks[..., 0].size


@pytest.mark.filterwarnings("ignore:No annotation reaches")
@pytest.mark.parametrize("spec, shape, tiles", [([], (), ["0, 1, …, 7"]), (["dp"], (6,), ["0, 1, 2, 3", "4, 5, 6, 7"])])
def test_scalars_and_vectors_have_tiles(spec, shape, tiles):
    assert cells(tensor(DP_TP, spec, *shape).tensors["x"], "tile") == tiles


def test_pending_sums_are_marked():
    (matmul,) = mp.jit(lambda x, w: x @ w, DP_TP, specs={"x": ["dp", "tp"]}).plan(shaped(8, 64), shaped(64, 2)).ops
    assert cells(matmul.outputs[0], "tile partial") == [f"Σ {rank}" for rank in (0, 4, 1, 5, 2, 6, 3, 7)]


def test_an_interleaved_split_shows_no_ranges():
    step = mp.jit(
        lambda x: mp.shard_tensor(x.reshape(-1), [...], name="flat").sum(), DP_TP[0], specs={"x": [None, "tp"]}
    )
    shown = words(step.plan(shaped(2, 8)).tensors["flat"]._repr_html_())
    assert "shard 3" in shown and "0:4" not in shown


@pytest.mark.parametrize("sizes", [(10_000,), (100, 100), (10, 10, 10, 10)])
def test_ten_thousand_ranks_stay_legible(sizes):
    mesh = mp.ProcessMesh.grid(**dict(zip("abcd", sizes)))
    for thing, name in ((mesh, "rank"), (tensor(mesh, list(mesh.dim_names), *sizes).tensors["x"], "tile")):
        shown = cells(thing, name)
        assert len(shown) <= 256 and (shown[0], shown[-1]) == ("0", "9999")


@pytest.mark.parametrize("name", ["gpipe", "1f1b"])
def test_a_schedule_shows_each_action_and_its_bubble(name):
    html = mp.Schedule(name, ranks=4, microbatches=9)._repr_html_()
    assert "bubble 25.0%" in words(html)  # (ranks - 1) / (microbatches + ranks - 1)
    assert html.count("<title>forward") == html.count("<title>backward") == 36


def test_a_long_schedule_has_a_small_picture():
    assert len(mp.Schedule("zero_bubble", ranks=32, microbatches=128)._repr_html_()) < 150_000


def test_the_chrome_trace_respects_dependencies():
    schedule = mp.Schedule("zero_bubble", ranks=3, microbatches=6, virtual_stages=2)
    events = json.loads(schedule.to_chrome_trace())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = {e["name"]: (e["ts"], e["ts"] + e["dur"], tracks[e["tid"]]) for e in events if e["ph"] == "X"}
    assert len(spans) == 3 * 6 * 6 and max(end for _, end, _ in spans.values()) == 1000 * schedule.makespan()
    for m in range(6):
        order = [spans[f"F{s}.{m}"] for s in range(6)] + [spans[f"I{s}.{m}"] for s in reversed(range(6))]
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(order))
        assert [track for *_, track in order[:6]] == [f"rank {s % 3}" for s in range(6)]


def test_eighty_layers_fold_into_the_rows_of_two():
    few, many = layered_plan(2).to_html(), layered_plan(80).to_html()
    assert many.count("<summary") == few.count("<summary") and many.count("<tr") == few.count("<tr")
    assert "params/* \N{MULTIPLICATION SIGN}80" in words(many) and len(many) < 100_000


def test_a_layer_that_differs_does_not_fold():
    specs = {"x": ["dp", None], "params/3/up": ["tp", None], "params/*/up": [None, "tp"]}
    rows = [line.split() for line in str(layered_plan(5, specs=specs)).splitlines()]
    assert ["params/*/up", "x4", "f32[64,", "256]", "[-,", "tp]", "annotated"] in rows
    assert ["params/3/up", "f32[64,", "256]", "[tp,", "-]", "annotated"] in rows


def test_a_tree_in_which_nothing_folds_still_gives_a_small_page():
    leaves = {f"w{i}": shaped(8, 8 * (i + 1)) for i in range(3000)}
    html = mp.jit(lambda leaves: 0.0, DP_TP, specs={"leaves": ["dp", "tp"]}).plan(leaves).to_html()
    assert len(html.encode()) < 2e6 and "and 1,501 more" in html


def test_the_source_has_layouts_and_collectives_beside_each_line():
    html, number = layered_plan(2).to_html(), line_of(mlp_loss, '"down"')
    (row,) = (text for text in map(words, html.split("<tr")) if text.partition("> ")[2].startswith(f"{number} x = "))
    assert 'layer["down"] f32[32, 64] [dp, -]' in row and "12.3 kB in 2 all-reduces over tp , forward" in row


def test_the_page_needs_nothing_else():
    html = layered_plan(2, pipeline=mp.Pipeline(2)).to_html()
    assert html.startswith("<!DOCTYPE html>") and "<svg" in html
    assert not re.search(r"<script|<link|\bsrc=|\bhref=|url\(|@import|https?:", html)
