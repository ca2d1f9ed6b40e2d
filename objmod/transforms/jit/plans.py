"""The warm path of `filter_jit`: finding the *plan* that serves a repeated call.

A plan checks everything itself, and any doubt is a `MISS`. If no plan serves a call, it takes the
slow path, which makes a new one.
"""

import gc
import weakref
from collections.abc import Hashable
from typing import Any

from objmod.core.base.node import Node
from objmod.core.trees.tree import Leaves
from objmod.transforms.jit.entry import Call, Entry
from objmod.transforms.jit.plan_checks import signature
from objmod.transforms.jit.planner import MISS, Plan, Sources, make_plan

_MOST_TRIED = 8
_MOST_SIGNATURES = 1024
_MOST_UNUSED = 12  # plans made for new modules since any plan served a call


class Plans:
    """One function's plans. Trying the recent ones is quicker than looking one up."""

    def __init__(self) -> None:
        self.recent: list[Plan] = []
        self._filed: dict[Hashable, list[Plan]] = {}
        self._seen: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        self._unused = [0]  # a list, so that a plan can reset it
        _everyones.add(weakref.ref(self, _everyones.discard))

    @property
    def are_idle(self) -> bool:
        """Whether each call seems to bring a new model, which no plan can serve."""
        return self._unused[0] >= _MOST_UNUSED

    def run_filed(self, sources: Sources) -> Any:
        """The result of a plan that is not among the recent ones, or `MISS`."""
        recent = self.recent  # `_drop` replaces the list, so a dead module's plan cannot return
        if not self._filed or self.are_idle:
            return MISS
        for plan in self._filed.get(_signature(sources), ()):
            if plan not in recent and (result := plan(sources.args, sources.kwargs)) is not MISS:
                _put_first(plan, recent)
                return result
        return MISS

    def is_worth_making(self, modules: list[Node]) -> bool:
        """While the plans are idle, a new one waits until a model comes back."""
        if not self.are_idle:
            return True
        if not modules or id(modules[0]) in self._seen:
            self._unused[0] = 0
            return True
        self._seen[id(modules[0])] = modules[0]
        return False

    def add(self, entry: Entry, call: Call, sources: Sources, donate: bool) -> None:
        """Make a plan for a call that is about to run."""
        if entry.outcome.patched or not entry.is_reusable:  # the next call will differ
            return
        if len(self._filed) >= _MOST_SIGNATURES:
            self.clear()
        filed_as, owner = _signature(sources), weakref.ref(self)
        if new := {id(x): x for x in call.modules if id(x) not in self._seen}:
            self._seen.update(new)
            self._unused[0] += 1
            self._drop(filed_as)  # older plans would keep the children that these replaced alive

        def forget(_: object) -> None:
            if plans := owner():
                plans._drop(filed_as)

        plan = make_plan(entry, call, sources, donate, forget, self._unused)
        _put_first(plan, self._filed.setdefault(filed_as, []))
        _put_first(plan, self.recent)

    def _drop(self, filed_as: Hashable) -> None:
        self.recent = []
        self._filed.pop(filed_as, None)

    def clear(self) -> None:
        self.recent, self._filed = [], {}


def _signature(sources: Sources) -> Hashable:
    return signature((sources.args, sources.kwargs), Leaves())


def _put_first(plan: Plan, plans: list[Plan]) -> None:
    plans.insert(0, plan)
    del plans[_MOST_TRIED:]


_everyones: set[weakref.ref[Plans]] = set()  # unlike a WeakSet, it can be copied in one step


def _forget_plans(phase: str, details: dict[str, int]) -> None:
    # A plan holds the fields of its modules, which would keep a cycle or a replaced child alive.
    if phase == "start" and details["generation"] == 2:
        for reference in _everyones.copy():
            if plans := reference():
                plans.clear()


gc.callbacks.append(_forget_plans)
