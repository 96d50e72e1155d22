"""What every Flax layer keeps, in NNX and in Linen: it is its op, under each transformation."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, traverse_util

import jax_ops
from jax_ops import linen as our_linen
from jax_ops import nnx as our_nnx
from tests.layers.layer_table import (
    KEY,
    LAYERS,
    SHAPE,
    under,
)
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.processes import run_python
from tests.support.sharding import collectives, mesh_of

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")


@pytest.fixture(params=LAYERS, ids=lambda layer: layer.name)
def spec(request):
    return request.param


@pytest.fixture
def x(spec, rng):
    return jnp.asarray(normal(rng, (20, 8) if spec.on_tree else SHAPE))


def by_path(tree):
    if isinstance(tree, nnx.State):
        return traverse_util.flatten_dict(nnx.to_pure_dict(tree), sep="/")
    return {
        k: v for own in tree.values() for k, v in traverse_util.flatten_dict(own, sep="/").items()
    }


def disturbed(params):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda p: p + normal(rng, p.shape) / 50, params)


def loss_of(y):
    return jnp.sin(y).sum()


def check(spec, variables, x, y, gradients):
    """Against the functional op, given the variables after the call."""

    def run(params):
        return spec.expected(variables | params, x, *spec.more(x))

    params = {path: variables[path] for path in gradients}
    assert_close(y, jax.jit(run)(params))
    expected = jax.jit(jax.grad(lambda params: loss_of(run(params))))(params)
    for path, gradient in gradients.items():
        assert_close(gradient, expected[path], 1e-4)


@pytest.mark.one_in(2)
class TestNnx:
    @pytest.fixture
    def layer(self, spec):
        layer = spec.nnx()
        nnx.update(layer, disturbed(nnx.state(layer, nnx.Param)))
        return layer

    @pytest.mark.one_in(1)
    def test_paths(self, spec):
        noted = {"weight_quantizer/trained_error": (6,)} if "Quant" in spec.name else {}
        assert jax.tree.map(np.shape, by_path(nnx.state(spec.nnx()))) == spec.variables | noted

    @pytest.mark.parametrize("wrap", [lambda f: f, nnx.remat], ids=["plain", "remat"])
    def test_jit_of_grad(self, spec, layer, x, wrap):
        def loss(layer, x):
            y = wrap(lambda layer, x: layer(x, *spec.more(x)))(layer, x)
            return loss_of(y), y

        gradients, y = nnx.jit(nnx.grad(loss, has_aux=True))(layer, x)
        check(spec, by_path(nnx.state(layer)), x, y, by_path(gradients))

    def test_vmap_and_scan_over_a_stack(self, spec, x):
        def call(layer, x):
            return layer(x, *spec.more(x))

        xs, alone = jnp.stack([x, 2 * x]), [spec.nnx(seed) for seed in (0, 1)]
        graph, states = nnx.graphdef(alone[0]), [nnx.state(nnx.clone(one)) for one in alone]
        expected = [nnx.jit(call)(one, x) for one, x in zip(alone, xs, strict=True)]
        for run in (nnx.vmap(call), nnx.scan(call, in_axes=0, out_axes=0)):
            stack = nnx.merge(graph, jax.tree.map(lambda *leaves: jnp.stack(leaves), *states))
            assert_close(run(stack, xs), expected)
            for path, value in by_path(nnx.state(stack)).items():
                assert_close(value, [by_path(nnx.state(one))[path] for one in alone])

    def test_mixed_precision(self, spec, x):
        layer = spec.nnx(**{"dtype": jnp.bfloat16} if spec.has_dtype else {})
        half = x.astype(jnp.bfloat16)

        def loss(layer):
            y = layer(half, *spec.more(half))
            return loss_of(y), y

        gradients, y = nnx.jit(nnx.grad(loss, has_aux=True))(layer)
        assert y.dtype == jnp.bfloat16
        assert all(g.dtype == np.float32 for g in jax.tree.leaves(gradients))
        wide = half.astype(np.float32)
        assert_close(y, spec.expected(by_path(nnx.state(layer)), wide, *spec.more(wide)), 0.03)

    @pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
    def test_sharded_batch(self, spec, layer, x, kind):
        def call(layer, x):
            return layer(x, *spec.more(x))

        mesh, alone = mesh_of(kind.replace("Manual", "Auto")), nnx.clone(layer)
        nnx.jit(call)(alone, x)
        if kind == "Manual" and not spec.on_tree:
            specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
            call = nnx.shard_map(call, mesh=mesh, **specs)

        def loss(layer, x):
            return loss_of(y := call(layer, x)), y

        with jax.set_mesh(mesh):
            placed, step = jax.device_put(x, jax.P("a")), nnx.jit(nnx.grad(loss, has_aux=True))
            counts = collectives(step.lower(layer, placed).compile())
            assert "all-gather" not in counts or spec.on_tree
            gradients, y = jax.device_get(step(layer, placed))
        variables = jax.device_get(by_path(nnx.state(layer)))
        for path in spec.variables:
            assert_close(variables[path], by_path(nnx.state(alone))[path])
        check(spec, variables, x, y, by_path(gradients))

    def test_orbax_round_trip(self, spec, layer, x, tmp_path):
        layer(x, *spec.more(x))
        restored = spec.nnx(seed=1)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", (nnx.state(layer), x))
            checkpointer.wait_until_finished()
            nnx.update(
                restored, checkpointer.restore(tmp_path / "saved", (nnx.state(restored), x))[0]
            )
        # A step that was set again from this batch would be three times as large.
        assert_equal(restored(3 * x, *spec.more(x)), layer(3 * x, *spec.more(x)))
        jax.tree.map(assert_equal, nnx.state(restored), nnx.state(layer))


@pytest.mark.one_in(2)
class TestLinen:
    @pytest.fixture
    def variables(self, spec, x):
        variables = jax.jit(lambda x: spec.linen().init(KEY, x, *spec.more(x)))(jnp.ones_like(x))
        return variables | {"params": disturbed(variables.get("params", {}))}

    def train(self, spec, module, variables, x):
        """The new variables, the result and the gradients."""

        def loss(params):
            own = variables | {"params": params}
            y, changed = module.apply(own, x, *spec.more(x), mutable="batch_stats")
            return loss_of(y), (own | changed, y)

        gradients, results = jax.grad(loss, has_aux=True)(variables["params"])
        return *results, {"params": gradients}

    @pytest.mark.one_in(1)
    def test_paths(self, spec, variables):
        assert jax.tree.map(np.shape, by_path(variables)) == spec.variables
        statistics = by_path({"": variables.get("batch_stats", {})})
        assert set(statistics) == {
            path for path in spec.variables if re.search("initial|fitted|mean|var", path)
        }

    @pytest.mark.parametrize("lift", [nn.jit, nn.remat])
    def test_grad(self, spec, variables, x, lift):
        if isinstance((None, *spec.more(x))[-1], int):  # The depth.
            lift = functools.partial(lift, static_argnums=(3,))
        run = jax.jit(functools.partial(self.train, spec, spec.linen(lift)))
        after, y, gradients = run(variables, x)
        check(spec, by_path(after), x, y, by_path(gradients))

    @pytest.mark.parametrize("transform", ["vmap", "scan"])
    def test_a_stack(self, spec, x, transform):
        class Member(nn.Module):
            @nn.compact
            def __call__(self, carry, x):
                return carry, spec.linen(name="layer")(x, *spec.more(x))

        axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
        stack, inputs = (
            getattr(nn, transform)(Member, **axes)(),
            (jnp.zeros(2), jnp.stack([x, 2 * x])),
        )
        variables = jax.jit(stack.init)(KEY, *inputs)
        (_, y), changed = jax.jit(functools.partial(stack.apply, mutable=True))(variables, *inputs)
        for index, own in enumerate(inputs[1]):
            member = {k: v[index] for k, v in under("layer/", by_path(changed)).items()}
            assert_close(y[index], spec.expected(member, own, *spec.more(own)))

    def test_mixed_precision(self, spec, variables, x):
        module = spec.linen(**{"dtype": jnp.bfloat16} if spec.has_dtype else {})
        half = x.astype(jnp.bfloat16)
        after, y, gradients = jax.jit(functools.partial(self.train, spec, module))(variables, half)
        assert y.dtype == jnp.bfloat16
        assert all(g.dtype == np.float32 for g in jax.tree.leaves(gradients))
        wide = half.astype(np.float32)
        assert_close(y, spec.expected(by_path(after), wide, *spec.more(wide)), 0.03)

    def test_sharded_batch(self, spec, variables, x):
        placed = jax.device_put(x, jax.NamedSharding(mesh_of("Auto"), jax.P("a")))
        run = jax.jit(functools.partial(self.train, spec, spec.linen())).lower(variables, placed)
        compiled = run.compile()
        assert "all-gather" not in collectives(compiled) or spec.on_tree
        after, y, gradients = jax.device_get(compiled(variables, placed))
        check(spec, by_path(after), x, y, by_path(gradients))

    def test_orbax_round_trip(self, spec, variables, x, tmp_path):
        run = jax.jit(functools.partial(self.train, spec, spec.linen()))
        saved, *_ = run(variables, x)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", (saved, x))
            checkpointer.wait_until_finished()
            restored, _ = checkpointer.restore(tmp_path / "saved", (variables, x))
        jax.tree.map(assert_equal, run(restored, 3 * x), run(saved, 3 * x))
        jax.tree.map(assert_equal, restored, saved)


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("dims", [(), (0, -2)])
def test_dropout_replaces_flaxs_in_nnx(rate, dims):
    x = jnp.ones(SHAPE)
    layers = [
        cls(rate, broadcast_dims=dims, rngs=nnx.Rngs(0)) for cls in (our_nnx.Dropout, nnx.Dropout)
    ]
    ours, theirs = layers
    axis = [1, 3] if dims else None
    for _ in range(2):
        key = nnx.clone(theirs.rngs)()
        assert_equal(nnx.jit(lambda m: m(x))(ours), jax_ops.dropout(key, x, rate, axis=axis))
        theirs(x)
    assert nnx.state(ours) == nnx.state(theirs)
    for rngs in (KEY, nnx.Rngs(dropout=KEY), nnx.Rngs(KEY).default):
        key = KEY if rngs is KEY else nnx.Rngs(KEY)()
        assert_equal(ours(x, rngs=rngs), jax_ops.dropout(key, x, rate, axis=axis))
    assert nnx.view(ours, deterministic=True, only=nnx.Dropout)(x) is x
    ours.eval()
    assert ours(x) is x and (ours(x, deterministic=False) == 0).any() == (rate > 0)


def test_dropout_replaces_flaxs_in_linen():
    class Model(nn.Module):
        dropout: type

        @nn.compact
        def __call__(self, x, train):
            return self.dropout(0.5, (1,), rng_collection="noise")(x, not train)

    class Dropout(nn.Dropout):
        """Gives the key that Flax's would take."""

        def __call__(self, x, deterministic):
            return self.make_rng(self.rng_collection)

    x, model, rngs = jnp.ones(SHAPE), Model(our_linen.Dropout), {"noise": KEY}
    key = Model(Dropout).apply({}, x, True, rngs=rngs)
    assert_equal(model.apply({}, x, True, rngs=rngs), jax_ops.dropout(key, x, 0.5, axis=(0, 2, 3)))
    assert_equal(model.apply({}, x, False), x)
    assert_equal(our_linen.Dropout(0.5).apply({}, x, False, KEY), jax_ops.dropout(KEY, x, 0.5))


@pytest.mark.parametrize("spec", [s for s in LAYERS if s.has_dtype], ids=lambda s: s.name)
def test_a_layer_pickled_without_promote_dtype_still_runs(spec, x):
    def run():
        layer = spec.nnx()
        for _, part in nnx.iter_modules(layer):
            if not isinstance(part, nnx.Linear | nnx.Conv):
                vars(part).pop("promote_dtype", None)
        return layer(x, *spec.more(x))

    assert jax.eval_shape(run).dtype == x.dtype


def test_metadata_reaches_its_variables(spec):
    owners = {"kernel": "kernel", "scale": "scale", "bias": "bias"}
    owners |= dict.fromkeys(["log_scale", "initial_scale", "fitted"], "scale")
    expected = {
        path: "time_kernel" if path == "time_emb_proj/kernel" else owners[name]
        for path in spec.variables
        if "quantizer" not in path and (name := path.split("/")[-1]) in owners
    }
    metadata = {f"{name}_metadata": {"tag": name} for name in expected.values()}
    layer = nnx.eval_shape(lambda: spec.nnx(**metadata))
    variables = {"/".join(path): v for path, v in nnx.to_flat_state(nnx.state(layer))}
    assert {path: variables[path].tag for path in expected} == expected


@pytest.mark.parametrize("spec", [s for s in LAYERS if s.has_dtype], ids=lambda s: s.name)
def test_promote_dtype_is_called_as_flax_calls_it(spec, x):
    def halve(arrays, dtype):
        return [None if array is None else jnp.asarray(array, jnp.bfloat16) for array in arrays]

    def in_nnx():
        return spec.nnx(promote_dtype=halve)(x, *spec.more(x))

    def in_linen():
        layer = spec.linen(promote_dtype=lambda *arrays, dtype: halve(arrays, dtype))
        return layer.apply(layer.init(KEY, x, *spec.more(x)), x, *spec.more(x), mutable=True)[0]

    assert jax.eval_shape(in_nnx).dtype == jax.eval_shape(in_linen).dtype == jnp.bfloat16


def test_partitioned_initializers_shard_the_parameters():
    init = nnx.with_partitioning(nnx.initializers.ones, ("a",))
    with jax.set_mesh(mesh_of("Auto")):
        layer = our_nnx.GroupNormSiLU(8, 2, scale_init=init)
        assert layer.scale[...].sharding.spec == jax.P("a")
        assert_close(layer(jnp.ones(SHAPE)), np.zeros(SHAPE))
    block = our_linen.ResBlock(
        8, 1e-5, 2, bias_init=nn.with_partitioning(nn.initializers.zeros, ("a",))
    )
    specs = nn.get_partition_spec(jax.eval_shape(block.init, KEY, jnp.ones(SHAPE)))
    assert specs["params"]["conv1"]["bias"] == jax.P("a")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: our_nnx.Dropout(0.5)(jnp.ones(3)), "Dropout: rngs must be given"),
        (lambda: our_nnx.Dropout(0.5, deterministic=None)(1.0), "Dropout: deterministic must be"),
        (lambda: our_nnx.Dropout(0.5, mode="up"), "Dropout: mode must be one of"),
        (lambda: our_nnx.Dropout(0.5, broadcast_dims=[1])(jnp.ones(3), rngs=KEY), "Dropout: broad"),
        (lambda: our_nnx.GroupNormSiLU(48), "GroupNormSiLU: num_groups must divide the 48"),
        (lambda: our_nnx.ResBlock(32, 48, epsilon=1, rngs=nnx.Rngs(0)), "ResBlock: num_groups"),
        (lambda: our_nnx.GroupNormSiLU(32, bias_init=nnx.initializers.normal()), ".*rngs must be"),
        (lambda: our_nnx.PrRoIPool(0), "PrRoIPool: output_size must be at least 1"),
        (lambda: our_linen.GroupNormSiLU().init(KEY, 1.0), "GroupNormSiLU: x must have channels"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call()


@pytest.mark.parametrize("module", ["nnx", "linen"])
def test_flax_is_optional(module):
    program = f"""
import sys, jax_ops
assert not {{"flax", "torch"}} & set(sys.modules)
sys.modules["flax"] = None
import jax_ops.{module}
"""
    assert "need Flax. Run `pip install flax`" in run_python("-c", program, check=False).stderr
