"""`filter_jit`: `api` is the callable, `cache` finds or makes a trace, `plans` is the fast path."""
