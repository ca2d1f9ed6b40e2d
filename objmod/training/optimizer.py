"""An optax transformation and its state, as a module."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from objmod.core.base.errors import BadValueError, ObjmodError
from objmod.core.base.kinds import OptState, Param
from objmod.core.base.node import MARKS, NO_MARKS, Fields
from objmod.core.base.origins import warn_caller
from objmod.core.graphs.filters import Filter, warn_of_unused_globs
from objmod.core.graphs.graph import Flat, survey
from objmod.core.jax_internals.traces import EAGER, current_trace
from objmod.core.modules.fields import field, number_as_array
from objmod.core.modules.state import State
from objmod.core.modules.untrained import refuse_added_numbers
from objmod.core.scopes.scope import local, write_all
from objmod.core.scopes.slots import slot_writes, storable
from objmod.core.trees.messages import abridge, describe, listing, no_parameters
from objmod.core.trees.storable import refuse_unstorable
from objmod.lifting.lift import atomically
from objmod.training.fitting import (
    active_arrays,
    arrays_to_add,
    present_paths,
    refuse_reshaped,
    reshaped,
)
from objmod.training.following import Follower, follow, moves_of, trail_of
from objmod.training.gradients import extra_for, gradients_for, is_function
from objmod.training.groups import Group, check_entries, check_transformation, digest, new_group
from objmod.training.hyperparameters import Lent, is_setting, settings_in, settle
from objmod.training.idling import as_bits, as_paths, counted, watch_frozen
from objmod.training.masks import trainable
from objmod.training.older_files import note_left_out
from objmod.training.optax_states import nodes_of

# The optimizers that a constructor made, by their id and that of the `update` they were given.
_originals: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


class Optimizer(Follower):
    """Trains a model with an optax transformation. It does not hold the model.

    Args:
        model: A module, or a pytree of modules.
        tx: An optax transformation. It, its masks and its labels see the trained arrays, by path.
        wrt: Which parameters to train; see `om.state`. A buffer is taken only where its kind is
            named, as in `om.All(om.Buffer, "encoder")`.

    Attributes:
        step: The number of updates so far.
        state: optax's state as a flat dict by path, such as `"0.mu.layers.0.weight"`. An entry
            may be assigned an array or a number.

    Examples:
        >>> model = om.Shared(3.0)
        >>> optimizer = om.Optimizer(model, optax.inject_hyperparams(optax.sgd)(0.5))
        >>> optimizer.state["hyperparams.learning_rate"] = 0.25
        >>> optimizer.update(model, om.filter_grad(lambda model: model.value**2)(model))
        >>> print(model.value, optimizer.step)
        1.5 1
    """

    step: Int[Array, ""] = field(kind=OptState)
    state: dict[str, Any] = field(kind=OptState)
    wrt: Any
    _groups: tuple[Group, ...] = field(repr=False)
    _sat_out: int = field(default=0, init=False, repr=False)  # see `idling.py`
    # Optimizers that `add` would start by different code must not share a trace.
    _init_digest: str = field(default="", init=False, repr=False)

    _objmod_watch = staticmethod(watch_frozen)

    @staticmethod
    def _objmod_paths(fields: Fields) -> set[str]:
        return {path for group in fields["_groups"] for path in group.paths}

    def __init__(self, model: Any, tx: Any, wrt: Filter = Param):
        check_transformation(tx, "om.Optimizer", "model")
        flat = survey(model)
        refuse_added_numbers(flat)
        params = flat.by_path(trainable(wrt, flat))
        if not params:
            raise no_parameters("om.Optimizer's wrt", wrt, [*flat.by_path(trainable(Param, flat))])
        warn_of_unused_globs(wrt, flat)
        _warn_of_false_ties(params)
        group, state = new_group(tx, params, 0)
        self.step = jnp.zeros((), jnp.int32)
        self.wrt, self._init_digest = wrt, digest(tx.init)
        self._groups, self.state, self._sat_out = (group,), state, 0
        note_left_out(self, flat, wrt, params)
        self._learn(flat)
        _originals[id(self), id(group.update)] = self

    def update(self, model: Any, grads: Any, **extra: Any) -> None:
        """Take one step, writing to `model` in place.

        Args:
            model: The model that this optimizer was made for, or one of the same structure.
                Arrays frozen since then are left unchanged.
            grads: A gradient module, or a dict of gradients by path. Pass complex
                gradients as JAX gives them: they are conjugated here.
            **extra: Passed to the transformation's `update`. Gradient modules become dicts.

        Examples:
            >>> model = om.Shared(3.0)
            >>> om.Optimizer(model, optax.sgd(0.5)).update(model, {"value": jnp.array(2.0)})
            >>> print(model.value)
            2.0
        """
        self._refuse_stack("Update")
        flat, groups = survey(model), self._groups
        layout, before = flat.layout, self._checked_state(groups)
        trainer = {path: group.number for group in groups for path in group.paths}
        active = active_arrays(flat, self.wrt, trainer, grads)
        self._refuse_moved(flat, before)
        self._refuse_late(active, before)
        if len(groups) > 1 and (names := [k for k, v in extra.items() if is_function(k, v)]):
            raise BadValueError(
                f"`{names[0]}` is a function of all the trained arrays, but optimizer.add has put "
                "them in several groups.\nMake a new om.Optimizer(model, tx) for all of them."
            )
        stepped, state, groups_after = {}, {}, []
        for group in groups:
            params = {path: flat.arrays[layout.index_of[path]] for path in group.paths}
            moved = [path for path in params if path in active and trainer[path] == group.number]
            refuse_reshaped(group.misfits(before, params))
            opt_state = group.optax_state(before)
            private = nodes_of(opt_state, optax.contrib.DifferentiallyPrivateAggregateState)
            gradient = gradients_for(grads, params, moved, layout, per_example=bool(private))
            options = {
                k: extra_for(k, v, params, moved, layout, opt_state) for k, v in extra.items()
            }
            idle = params.keys() - moved
            group, entries, new = group.step(before, params, gradient, idle, options)
            refuse_reshaped(reshaped(params, new))
            stepped |= {active[path]: _placed_like(new[path], params[path]) for path in moved}
            state |= entries
            groups_after.append(group)
        refuse_reshaped(reshaped(before, state))
        # One write, so that neither Ctrl-C nor another thread finds half a step.
        writes = slot_writes((flat.slots[index], array) for index, array in stepped.items())
        state = {path: storable(array) for path, array in state.items()}
        new_fields = {"step": self.step + 1, "_groups": tuple(groups_after), "state": state}
        refuse_unstorable(new_fields, "An optimizer")
        self._learn(flat)
        write_all(writes + [(self, name, value) for name, value in new_fields.items()])
        trail_of(self).seen_idle |= trainer.keys() - active

    def add(self, model: Any, wrt: Filter, tx: Any = None) -> None:
        """Start training more arrays, with a state and a count of their own. The rest is kept.

        The new arrays form a group that is stepped apart from the others, so a schedule starts
        again for them, and clipping by the global norm sees one group at a time. If layers
        were inserted, removed, reordered or tied, this also moves their state along with them.

        Args:
            model: As for `update`.
            wrt: Which parameters to add, of those that are not frozen. The ones that the optimizer
                has already are left alone, unless there are no others: then they start afresh.
            tx: Their transformation. By default it is the first one, with its present settings.

        Examples:
            >>> model = om.freeze(nn.Linear(2, 3, key=jax.random.key(0)), "weight")
            >>> optimizer = om.Optimizer(model, optax.sgd(0.1, momentum=0.9))
            >>> optimizer.add(om.unfreeze(model), "weight")
            >>> list(optimizer.state)
            ['0.trace.bias', 'group1.0.trace.weight']
        """
        self._refuse_stack("Add to")
        if tx is not None:
            check_transformation(tx, "optimizer.add", "model, wrt")
        flat = survey(model)
        before = self._checked_state(self._groups)
        names = present_paths(flat, trained_paths(self), moves_of(self, flat))
        params = {old: flat.arrays[flat.layout.index_of[new]] for old, new in names.items() if new}
        names |= {path: None for group in self._groups for path in group.misfits(before, params)}
        groups, state = [], {}
        for group in self._groups:
            group, entries = group.renamed(before, names)
            groups.append(group)
            state |= entries
        late = {new for path in self._late() if (new := names.get(path))}
        has_moved = any(old != new for old, new in names.items())
        params = arrays_to_add(flat, wrt, groups, late, has_moved)
        warn_of_unused_globs(wrt, flat)
        if params:
            _warn_of_false_ties(params)
            group, entries = self._new_group(params, tx, state)
            groups.append(group)
            state |= entries

        def write() -> None:
            self.wrt = self.wrt if wrt is self.wrt else (self.wrt, wrt)
            self._groups, self.state, self._moves = tuple(groups), state, None
            self._sat_out = as_bits((late - params.keys()) & counted(groups, state), groups)
            note_left_out(self, flat, wrt, trained_paths(self))

        atomically(write)
        trail = trail_of(self)
        trail.frozen_at, trail.seen_idle = {}, late - params.keys()
        self._learn(flat, [path for group in groups for path in group.paths])

    def _new_group(self, params: State, tx: Any, state: State) -> tuple[Group, State]:
        groups = self._groups
        is_eager = local.scope is None and current_trace() is EAGER
        is_original = is_eager and (id(self), id(groups[0].update)) in _originals
        start = groups[0].transformation(is_original) if tx is None else tx
        try:
            group, entries = new_group(start, params, len(groups))
        except ObjmodError:
            raise
        except ValueError as error:
            raise BadValueError(
                f"optax could not start on {abridge([*params])}: {describe(error)}\n"
                "Pass a `tx` whose masks and labels name just these arrays, as "
                "om.mask(model, filter, wrt=wrt) does."
            ) from error
        if tx is None:  # copies, since an array that is held twice cannot be donated
            settings = {group.prefix + p: x for p, x in state.items() if is_setting(p)}
            entries |= {path: jnp.copy(x) for path, x in settings.items() if path in entries}
        return group, entries

    @property
    def optax_state(self) -> Any:
        """The state in optax's own structure, to read or assign. After `add`, a tuple of them.

        Examples:
            >>> optimizer = om.Optimizer(om.Shared(3.0), optax.inject_hyperparams(optax.sgd)(0.5))
            >>> optimizer.optax_state = optax.tree.set(optimizer.optax_state, learning_rate=0.25)
            >>> print(optimizer.optax_state.hyperparams["learning_rate"])
            0.25
        """
        groups = self._groups
        state = self._checked_state(groups)
        states = [group.optax_state(state) for group in groups]
        for group, opt_state in zip(groups, states, strict=True):
            for path, settings in settings_in(opt_state, group.prefix):
                self._lend(path, settings)
        return states[0] if len(states) == 1 else tuple(states)

    @optax_state.setter
    def optax_state(self, value: Any) -> None:
        groups = self._groups
        old = self._checked_state(groups)
        states = [group.optax_state(old) for group in groups]
        expected = jax.tree.structure(states[0] if len(states) == 1 else tuple(states))
        leaves, structure = jax.tree.flatten(value)
        advice = "Assign an edited optimizer.optax_state. Nothing was changed."
        if structure != expected:
            raise BadValueError(
                f"optax_state was given {describe(value)}, which has another structure.\n{advice}"
            )
        paths = [path for group in groups for path in group.entries()]
        new = {
            path: number_as_array(x, old[path], path) if isinstance(x, int | float) else x
            for path, x in zip(paths, leaves, strict=True)
        }
        if problems := [
            f"{path}: {describe(x)} for {describe(old[path])}"
            for path, x in new.items()
            if getattr(x, "shape", None) != old[path].shape
        ]:
            raise BadValueError(listing("optax_state does not fit:", problems, advice))
        self.state = new
        if local.scope is not None:
            kept = {id(d) for _, d in settings_in(value, "")}
            local.scope.lent = [loan for loan in local.scope.lent if id(loan[1]) not in kept]

    if not TYPE_CHECKING:  # it is an attribute in the base class

        @property
        def _objmod_values(self) -> Fields:
            """Every read of a field comes through here, so none sees a number in `state`."""
            fields = super()._objmod_values
            # `jax.tree.map` may have put numbers there on purpose, as axes.
            if type(fields.get("state")) is dict and not fields.get(MARKS, NO_MARKS).places:
                settle(fields["state"], fields.get("step"))
            return fields

    def _lend(self, path: str, settings: dict[str, Any]) -> None:
        """optax's users edit this dict in place. That takes effect or, in a transform, raises."""
        if local.scope is not None:
            message = (
                f"{path} was edited in what optimizer.optax_state gave, which is a copy inside a "
                "transform.\nAfter the edit, assign optax_state; or edit optimizer.state instead."
            )
            local.scope.lent.append((message, settings, dict(settings)))
        elif current_trace() is EAGER:
            fields = self._objmod_values
            fields["state"] = fields["state"] | {f"{path}.{k}": Lent(settings, k) for k in settings}

    def _refuse_stack(self, action: str) -> None:
        if self.step.ndim:
            raise BadValueError(
                f"This is a stack of optimizers, of shape {self.step.shape}.\n"
                f"{action} it as a mapped argument of om.filter_vmap."
            )

    def _refuse_moved(self, flat: Flat, state: State) -> None:
        moves = moves_of(self, flat)
        if moves and any(group.has_moments(state) for group in self._groups):
            raise BadValueError(
                f"Arrays have changed places since the last step: {abridge([*moves])}.\n"
                "Call optimizer.add(model, optimizer.wrt), which moves their state with them."
            )

    def _late(self) -> set[str]:
        """The paths that sat out a step."""
        return as_paths(self._sat_out, self._groups) | trail_of(self).seen_idle

    def _refuse_late(self, active: Collection[str], state: State) -> None:
        back = self._late().intersection(active)
        if back and (late := sorted(back & counted(self._groups, state))):
            raise BadValueError(
                f"The optimizer counted steps while {abridge(late)} was frozen, so its steps would "
                "be several times too large.\nAfter om.unfreeze, call optimizer.add(model, wrt) "
                "with a filter for those arrays, which starts their state and count afresh.\n"
                "To train parts in turn, give each an optimizer of its own."
            )

    def _learn(self, flat: Flat, paths: Iterable[str] = ()) -> None:
        state = self._checked_state(self._groups)
        has_moments = any(group.has_moments(state) for group in self._groups)
        follow(self, flat, paths or trained_paths(self), minds_moves=has_moments)

    def _checked_state(self, groups: Sequence[Group]) -> State:
        state = dict(self.state)
        settle(state, self.step)  # inside a transform, an edit is made to a copy of the field
        check_entries(state, groups)
        return state


def trained_paths(optimizer: Optimizer) -> set[str]:
    return {path for group in optimizer._groups for path in group.paths}


def _placed_like(new: Any, old: Any) -> Any:
    """On explicit mesh axes, an update would hand the state's sharding on to the parameter."""
    sharding = jax.typeof(old).sharding
    return new if jax.typeof(new).sharding == sharding else jax.sharding.reshard(new, sharding)


def _warn_of_false_ties(params: State) -> None:
    first_paths: dict[int, str] = {}
    for path, array in params.items():
        if first_paths.setdefault(id(array), path) != path:
            warn_caller(
                f"{first_paths[id(array)]} and {path} hold the same array, which does not tie "
                "them: they will be trained apart.\nTo tie them, hold one om.Shared(array) in "
                "both places; to keep them apart, give one a copy."
            )
