"""Calls Python from a JAX computation, in the order of the program, on any number of devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np


def call_in_order(jax: Any, function: Callable[..., None], values: Sequence[Any]) -> None:
    """Under `pmap` or `shard_map` it is called once, with the devices as the values' first axis."""
    primitive = _shardable_callback() if jax.device_count() > 1 else None
    if primitive is None:
        jax.debug.callback(function, *values, ordered=True)
        return
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes:
        values = [jax.lax.all_gather(jax.lax.stop_gradient(value), axes) for value in values]

    def on_the_first(device: Any, *arrays: Any) -> tuple[()]:
        if not np.asarray(device):
            function(*map(np.asarray, arrays))
        return ()

    primitive.bind(jax.lax.axis_index(axes) if axes else 0, *values, function=on_the_first)


@cache
def _shardable_callback() -> Any:
    """JAX's ordered debug callback refuses several devices, and its IO callback refuses `grad`,
    `vmap` and `remat`. This has the rules of the first, and is placed like the second.

    None for a release of JAX that lacks the private parts that it is made of.
    """
    try:
        import jax
        from jax._src.callback import _callback_op_sharding, emit_python_callback
        from jax._src.debugging import OrderedDebugEffect, debug_batching_rule
        from jax._src.effects import shardable_ordered_effects
        from jax._src.interpreters.batching import primitive_batchers
        from jax.extend.core import Primitive
        from jax.interpreters import ad, mlir
    except ImportError:
        return None

    class Recorded(OrderedDebugEffect):
        pass

    def run_now(*values: Any, function: Any) -> Any:
        jax.effects_barrier()  # type: ignore[no-untyped-call]
        return function(*values)

    def lower(context: Any, *values: Any, function: Any) -> Any:
        sharding = _callback_op_sharding(context.module_context.axis_context, None, [])
        given = context.tokens_in.get(effect), list(values), context.avals_in
        result, token, _ = emit_python_callback(
            context, function, *given, [], has_side_effect=True, sharding=sharding
        )
        context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
        return result

    shardable_ordered_effects.add_type(Recorded)
    effect = Recorded()
    primitive: Any = Primitive("tensordiff_record")
    primitive.multiple_results = True
    primitive.def_impl(run_now)
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], {effect}))
    ad.primitive_jvps[primitive] = lambda values, _, **rest: (primitive.bind(*values, **rest), [])
    primitive_batchers[primitive] = partial(debug_batching_rule, primitive=primitive)
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive
