"""Sub-meshes, a second mesh over the same ranks, and rank orders, in steps that run."""

import jax
import jax.numpy as jnp
import numpy as np

import meshpar as mp
from helpers import assert_close, normal, plain


def test_attention_on_one_mesh_and_experts_on_another():
    topology = mp.Topology(8, {"tp": 2, "ep": 4, "etp": 1})

    def loss(params, x):
        q = jnp.einsum("bsd,dhe->bshe", x, params["heads"])
        x += jax.nn.dot_product_attention(q, q, q).reshape(x.shape)
        with topology.expert_mesh:
            experts = mp.shard_tensor(params["experts"], ["ep", None, None])
            routed = mp.shard_tensor(
                jnp.einsum("bse,bsd->ebsd", jax.nn.softmax(x[..., :4]), x), ["ep", "edp", None, None]
            )
        return jnp.tanh(jnp.einsum("ebsd,edf->bsf", routed, experts)).mean()

    args = {"heads": normal(8, 2, 4), "experts": normal(4, 8, 6)}, normal(4, 5, 8)
    step = mp.jit(jax.grad(loss), topology.mesh, specs={"params/heads": [None, "tp", None], "x": ["dp", None, None]})
    grads = step(*args)
    assert_close(grads, plain(jax.grad(loss), *args))
    assert step.plan(*args).repeated_flops == 0
    held = {shard.device.id: shard.index[0].start for shard in grads["experts"].addressable_shards}
    assert held == {rank: topology.group("ep", rank=rank).index for rank in range(8)}


def test_a_custom_rank_order_decides_who_holds_what():
    topology = mp.Topology(4, {"dp": 2, "mp": 2}, order="mp-dp", ranks=[3, 1, 0, 2])
    result = mp.jit(jnp.negative, topology.mesh, specs={"0": ["dp", "mp"]})(np.arange(4.0).reshape(2, 2))
    assert {shard.device.id: -shard.data.item() for shard in result.addressable_shards} == {3: 0, 1: 1, 0: 2, 2: 3}


def test_a_tensors_attributes_stand_apart_from_an_ops_view_of_it():
    mesh = mp.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], ["x", "y"])

    def model(w, tokens):
        with mesh[1]:
            w = mp.shard_tensor(w, [None, "y"], name="weight")
        tokens = mp.shard_tensor(tokens, ["x", None], name="input")
        layer = mp.shard_op(lambda inputs: jnp.sin(inputs @ w), in_specs=(["y", None],), out_specs=[None, "x"])
        return mp.shard_tensor(layer(inputs=tokens), [...], mesh=mesh[0], name="open")

    args, step = (normal(6, 8), normal(4, 6)), mp.jit(model, mesh)
    assert_close(step(*args), plain(model, *args))
    given = step.plan(*args).annotated

    def said(attr):
        return (
            attr.process_mesh,
            attr.dims_mapping,
            attr.is_annotated("process_mesh"),
            attr.is_annotated("dims_mapping"),
        )

    assert said(given.tensors["weight"].dist_attr) == (mesh[1], [-1, 0], True, True)
    assert said(given.tensors["input"].dist_attr) == (mesh, [0, -1], True, True)
    assert said(given.tensors["open"].dist_attr) == (mesh[0], [-1, -1], True, False)
    matmul, sine = given.ops
    assert list(map(said, matmul.inputs)) == [(mesh, [1, -1], True, True), (mesh, [-1, -1], True, False)]
    assert said(matmul.outputs[0]) == (mesh, [-1, -1], True, False)
    assert said(sine.outputs[0]) == (mesh, [-1, 0], True, True)
