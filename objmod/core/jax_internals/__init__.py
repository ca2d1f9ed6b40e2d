"""All that leans on JAX's internals, so that a new JAX breaks objmod in one place.

Nothing here imports a private module, but JAX promises none of this behaviour. Each assumption has
a test in `tests/core/test_jax_internals.py` that names it.
"""
