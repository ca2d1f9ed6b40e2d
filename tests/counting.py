"""Counting compilations and operations."""

import contextlib

import jax
import jax.monitoring
from jax.extend.core import subjaxprs


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def equations(jaxpr):
    return [*jaxpr.eqns, *[eqn for inner in subjaxprs(jaxpr) for eqn in equations(inner)]]
