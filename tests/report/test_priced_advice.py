"""Advice gives the time and the memory of the plan that following it leads to."""

import jax
import jax.numpy as jnp
import pytest

import meshpar as mp
from meshpar.report import advice
from meshpar.report.units import in_bytes, in_seconds
from report_models import layered_plan, line_of, shaped

H100 = mp.Hardware("h100")
WIDE = {"rows": 2**19, "width": 4096, "hardware": H100}


def told(plan, title):
    return [item.text for item in plan._advice if item.title == title]


def change(now, then):
    times, held = (f"{in_seconds(then.step_time)}, not {in_seconds(now.step_time)}"), in_bytes(then.peak_memory)
    return f"the step would take {times}, and hold {'the same ' * (held == in_bytes(now.peak_memory))}{held}"


def test_a_better_order_of_axes():
    bad, good = (
        layered_plan(2, mesh=mp.ProcessMesh.grid(**s), **WIDE) for s in ({"tp": 8, "dp": 8}, {"dp": 8, "tp": 8})
    )
    (text,) = told(bad, "Order of axes")
    assert "along 'tp' cross the network" in text and f"mp.ProcessMesh.grid(dp=8, tp=8), {change(bad, good)}" in text
    assert told(good, "Order of axes") == []


def test_spreading_state_that_does_not_fit():
    options = {"mesh": mp.ProcessMesh.grid(dp=8), "rows": 2**15, "width": 8192, "hardware": H100}
    with pytest.warns(mp.ShardingWarning, match="smallest plan"):
        plan = layered_plan(16, {"x": ["dp", None]}, **options)
    mended = layered_plan(16, {"x": ["dp", None], "params": mp.Spread("dp"), "state": mp.Spread("dp")}, **options)
    (text,) = told(plan, "Large replicated argument")
    assert change(plan, mended) in text and text.endswith("which fits.")


@pytest.mark.parametrize("hardware", [None, H100])
def test_a_decode_step_is_not_told_to_gather_its_weights_for_every_token(hardware):
    def decode(weights, x):
        for up, down in weights:
            x = x + jnp.tanh(x @ up) @ down
        return x

    weights = [(shaped(4096, 16384), shaped(16384, 4096))] * 8
    specs = {"x": ["dp", None], "weights/*/0": [None, "tp"]}
    plan = mp.jit(decode, mp.ProcessMesh.grid(dp=2, tp=4), specs=specs, hardware=hardware).plan(
        weights, shaped(16, 4096)
    )
    assert told(plan, "Large replicated argument") == []


def test_a_costly_annotation():
    def planned(spec):
        def fn(x, w):
            return (mp.shard_tensor(jnp.tanh(x @ w), spec) @ w).sum()

        step = mp.jit(fn, mp.ProcessMesh.grid(dp=64), specs={"x": ["dp", None]}, hardware=H100)
        return step.plan(shaped(2**18, 1024), shaped(1024, 1024))

    plan = planned([None, None])
    (text,) = told(plan, "Costly annotation")
    assert change(plan, planned([mp.ANY, None])) in text


def test_repeated_work_outside_matmuls():
    def fn(x, w):
        return jnp.cumsum(x)[:64] @ w

    step = mp.jit(fn, mp.ProcessMesh.grid(tp=8), specs={"x": [None], "w": [None, "tp"]}, hardware=H100)
    (item,) = step.plan(shaped(2**28 + 1), shaped(64, 64))._advice[:1]
    assert item.title == "Repeated work" and "along 'tp'" in item.text and item.line.number == line_of(fn, "cumsum")


@pytest.mark.parametrize(("processes", "hardware", "count"), [(2, None, 1), (1, None, 0), (2, H100, 0)])
def test_several_hosts_and_no_hardware(processes, hardware, count, monkeypatch):
    monkeypatch.setattr(advice, "process_count", lambda mesh: processes)
    found = told(layered_plan(1, hardware=hardware), "No hardware")
    assert len(found) == count and all("hardware=mp.Hardware.detect()" in text for text in found)


def test_a_schedule_that_is_slower_in_lock_step_is_priced_against_1f1b():
    def loss(stack, x):
        return jnp.square(jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, stack)[0]).mean()

    def planned(schedule):
        options = {"pipeline": mp.Pipeline(16, schedule=schedule), "hardware": mp.Hardware("h100")}
        step = mp.jit(jax.grad(loss), mp.ProcessMesh.grid(pp=4), **options)
        return step.plan(shaped(8, 4096, 4096), shaped(1 << 17, 4096))

    slow, fast = planned("zero_bubble"), planned("1f1b")
    (text,) = told(slow, "Slower schedule")
    assert f"With schedule='1f1b', the step would take {in_seconds(fast.step_time)}, not" in text
    assert "Slower schedule" not in str(fast)
