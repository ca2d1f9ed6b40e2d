"""Rewriting a jaxpr traced on Explicit mesh axes so that the compiler may partition it.

On Explicit axes every intermediate has a fixed sharding, and an initializer's is "replicated":
each device would draw a whole weight and then keep a slice. Tracing on Auto axes to begin with
is no way out, because JAX then refuses any key that was made under the Explicit mesh.
"""

from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from objmod.lifting.staging import replay


def auto_mesh(mesh: Any) -> Any:
    """`mesh` with Auto axes in place of its Explicit ones."""
    types = [AxisType.Auto if kind is AxisType.Explicit else kind for kind in mesh.axis_types]
    return mesh.update(axis_types=tuple(types)) if mesh.explicit_axes else mesh


def replay_on_auto_axes(jaxpr: Any, *inputs: Any) -> list[Any]:
    """Call it under an Auto mesh, with inputs on that mesh."""
    # An equation's context holds the mesh that it was traced under.
    context = jax.make_jaxpr(jax.lax.neg)(0).eqns[0].ctx
    eqns = [eqn.replace(params=_relaxed_params(eqn), ctx=context) for eqn in jaxpr.eqns]
    variables = [*jaxpr.constvars, *jaxpr.invars]
    return replay(jaxpr.replace(constvars=[], invars=variables, eqns=eqns), *inputs)


def _relaxed_params(eqn: Any) -> dict[str, Any]:
    if eqn.primitive.name == "shard_map":  # its body is on Manual axes either way
        return eqn.params | {"mesh": auto_mesh(eqn.params["mesh"])}
    return {name: _relaxed(param) for name, param in eqn.params.items()}


def _relaxed(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_relaxed, param))
    if isinstance(param, NamedSharding):
        mesh = param.mesh
        return NamedSharding(auto_mesh(mesh), PartitionSpec()) if mesh.explicit_axes else param
    if hasattr(param, "consts"):  # a closed jaxpr, which before JAX 0.12 has a class of its own
        return _retraced(param.jaxpr, param.consts)
    if isinstance(param, Jaxpr):
        return _retraced(param, []).jaxpr
    return param


def _retraced(jaxpr: Any, constants: Any) -> Any:
    types = [x.aval.update(sharding=_relaxed(x.aval.sharding)) for x in jaxpr.invars]
    return jax.make_jaxpr(lambda *inputs: replay_on_auto_axes(jaxpr, *constants, *inputs))(*types)
