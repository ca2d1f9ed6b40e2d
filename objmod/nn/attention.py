"""Multi-head attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Real

import objmod as om
from objmod.core.base.hints import MaybeNone
from objmod.core.modules.rng import KeySource, drawn
from objmod.inspecting.capturing import is_recorded, record
from objmod.lifting.changes import may_reshape
from objmod.nn.cache import KeyValueCache, MemoryCache, TokenCache, check_length, has_room, recalled
from objmod.nn.checks import (
    check_callable,
    check_divides,
    check_shape,
    check_sizes,
    checked_input,
    checked_mask,
    checked_number,
    describe,
    is_integer,
    mismatch,
)
from objmod.nn.dot_product import Implementation, Reach, attend
from objmod.nn.dropout import Dropout
from objmod.nn.linear import Linear
from objmod.nn.meshes import sharded_like
from objmod.nn.parameters import LECUN_NORMAL, ZEROS, cast, check_dtype, held
from objmod.nn.settings import Setting, checked_setting
from objmod.nn.sizes import is_symbolic


class MultiheadAttention(om.Module):
    """Scaled dot-product attention with several heads, between learned projections.

    For `om.capture`, each call records its `weights`, after dropout, as
    `(*batch, heads, queries, keys)`. A capture that selects them does without a fused kernel.

    Args:
        embed_dim: The number of features of the queries and of the output.
        num_heads: The number of heads.
        dropout: The rate of dropout on the attention weights.
        num_kv_heads: The number of heads of keys and values, each shared by a group of
            consecutive query heads; by default `num_heads`.
        head_dim: The size of each head; by default `embed_dim // num_heads`.
        kdim: The number of features of the keys; by default `embed_dim`.
        vdim: That of the values; by default `kdim`.
        rotary: A `RotaryEmbedding`, applied to the heads of the queries and keys.
        scale: What the logits are multiplied by; by default `head_dim ** -0.5`.
        window: Let a query see only the keys up to `(before, after)` positions from its own; one
            integer stands for both. It is JAX's `local_window_size`.
        implementation: `"xla"` or `"cudnn"`, for `jax.nn.dot_product_attention`.
        use_bias: Whether to learn a bias.
        dtype: How the parameters are stored.
        weight_init: One of `jax.nn.initializers`; LeCun normal by default.
        bias_init: Likewise; zeros by default.
        key: The key for the initializers.

    Attributes:
        cache: The `KeyValueCache` that `nn.decoding` or `init_cache` made, or `None`.

    Examples:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, key=jax.random.key(0))
        >>> attention(jnp.ones((5, 8)), is_causal=True).shape
        (5, 8)
    """

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    out_proj: Linear
    dropout: Dropout | None
    rotary: Callable[..., Any] | None
    cache: KeyValueCache | MaybeNone
    # The projections know these too, but surgery may put any callable in their place.
    input_sizes: tuple[int, int, int]
    head_dim: int
    # These are private, as a subclass may have its own `window`.
    _window: tuple[int, int] | None = om.field(default=None, repr=False)
    _implementation: Implementation | None = om.field(default=None, repr=False)
    _scale: float | None = om.field(default=None, repr=False)

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: Setting = 0.0,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        rotary: Callable[..., Any] | None = None,
        scale: float | None = None,
        window: int | Sequence[int] | None = None,
        implementation: Implementation | None = None,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        key: KeySource,
    ):
        kdim = embed_dim if kdim is None else kdim
        vdim = kdim if vdim is None else vdim
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_sizes(self, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim)
        check_divides(self, "num_kv_heads", num_kv_heads, num_heads=num_heads)
        if head_dim is None:
            check_divides(self, "num_heads", num_heads, embed_dim=embed_dim)
            head_dim = embed_dim // num_heads
        check_sizes(self, head_dim=head_dim)
        check_dtype(self, dtype)
        if rotary is not None:
            check_callable(self, "rotary", rotary, "Pass nn.RotaryEmbedding().")
        rate = checked_setting(self, "dropout", dropout, most=1.0)
        linear = functools.partial(
            Linear, use_bias=use_bias, dtype=dtype, weight_init=weight_init, bias_init=bias_init
        )
        keys = jax.random.split(drawn(key), 5)
        self.q_proj = linear(embed_dim, num_heads * head_dim, key=keys[0])
        self.k_proj = linear(kdim, num_kv_heads * head_dim, key=keys[1])
        self.v_proj = linear(vdim, num_kv_heads * head_dim, key=keys[2])
        self.out_proj = linear(num_heads * head_dim, embed_dim, key=keys[3])
        self.dropout = Dropout(rate, key=keys[4]) if isinstance(rate, jax.Array) or rate else None
        self.rotary = rotary
        self.cache = None
        self.input_sizes = embed_dim, kdim, vdim
        self.head_dim = head_dim
        self._window = self._checked_window(window)
        self._implementation = self._checked_implementation(implementation)
        self._scale = self._checked_scale(scale)

    @property
    def scale(self) -> float | None:
        """What the logits are multiplied by, or `None` for the default. It can be assigned."""
        return self._scale

    @scale.setter
    def scale(self, scale: float | None) -> None:
        self._scale = self._checked_scale(scale)

    @property
    def window(self) -> tuple[int, int] | None:
        """How many keys before and after its own position a query may see. It can be assigned."""
        return self._window

    @window.setter
    def window(self, window: int | Sequence[int] | None) -> None:
        self._window = self._checked_window(window)

    @property
    def implementation(self) -> Implementation | None:
        """The kernel that `jax.nn.dot_product_attention` is asked for. It can be assigned."""
        return self._implementation

    @implementation.setter
    def implementation(self, implementation: Implementation | None) -> None:
        self._implementation = self._checked_implementation(implementation)

    def _checked_scale(self, scale: Any) -> float | None:
        return None if scale is None else checked_number(self, "scale", scale)

    def _checked_window(self, window: Any) -> tuple[int, int] | None:
        if window is None:
            return None
        pair = tuple(window) if isinstance(window, Sequence) else (window, window)
        if len(pair) != 2 or not all(is_integer(size) and size >= 0 for size in pair):
            expected = "window to be an integer of at least 0, or a pair (before, after)"
            raise mismatch(self, expected, describe(window))
        return int(pair[0]), int(pair[1])

    def _checked_implementation(self, name: Any) -> Implementation | None:
        if name not in (None, "xla", "cudnn"):
            raise mismatch(self, 'implementation to be "xla", "cudnn" or None', describe(name))
        return name

    def init_cache(
        self, max_length: int, batch_shape: Sequence[int] = (), *, dtype: DTypeLike | None = None
    ) -> None:
        """Give this layer a plain cache for self-attention, until `None` is assigned to `cache`.

        Each later call adds its keys and values to it, and sees them all. Unlike that of
        `nn.decoding`, it remembers no `key_mask`.

        Args:
            max_length: The number of positions to make room for. More is an error.
            batch_shape: The batch axes of the inputs to come.
            dtype: How the keys and values are stored; by default as the parameters are.
        """
        if not isinstance(batch_shape, Sequence):
            raise mismatch(self, "batch_shape to be a tuple of sizes", describe(batch_shape))
        if not is_symbolic(max_length):
            check_sizes(self, max_length=max_length)
        projections = self.k_proj, self.v_proj, self.q_proj, self.out_proj
        weights: list[Array] = [
            held(linear.weight) for _, linear in om.modules(projections, Linear)
        ]
        # The blocks of a `Stack` have leading axes, and so may a projection that is one itself.
        stacked = min((weight.shape[:-2] for weight in weights), key=len, default=())
        heads = self._key_features(stacked) // self.head_dim
        if dtype is None:
            dtype = weights[0].dtype if weights else jnp.float32
        check_dtype(self, dtype)
        shape = *stacked, *batch_shape, max_length, heads, self.head_dim
        self.cache = KeyValueCache(
            jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(stacked, jnp.int32)
        )

    def _key_features(self, stacked: tuple[int, ...]) -> int:
        """The size of the last axis that `k_proj` gives, which may be any callable."""
        if hasattr(self.k_proj, "out_features"):
            return self.k_proj.out_features
        positions = 5, 7  # sizes that a stack of weights is unlikely to broadcast against

        def project(projection: Any) -> Array:
            return projection(jnp.zeros((*positions, self.input_sizes[1])))

        fix = "Assign a cache of zeros yourself: nn.KeyValueCache(keys, values, length)."
        error = mismatch(self, "a k_proj whose sizes a dry run shows", describe(self.k_proj), fix)
        try:
            mapped = functools.reduce(
                lambda fn, size: om.filter_vmap(fn, axis_size=size), reversed(stacked), project
            )
            shape = om.filter_eval_shape(mapped, self.k_proj).shape
        except (TypeError, ValueError) as reason:
            raise error from reason
        if shape[:-1] != (*stacked, *positions):
            raise error
        return shape[-1]

    def __call__(
        self,
        query: Float[Array, "*batch queries embed_dim"],
        key: Float[Array, "*batch keys kdim"] | None = None,
        value: Float[Array, "*batch keys vdim"] | None = None,
        *,
        mask: Bool[Array, "..."] | None = None,
        key_mask: Bool[Array, "*batch _"] | None = None,
        bias: Float[Array, "..."] | None = None,
        is_causal: bool = False,
        positions: Real[Array, "... queries"] | None = None,
        window: int | Sequence[int] | None = None,
        implementation: Implementation | None = None,
    ) -> Float[Array, "*batch queries embed_dim"]:
        """Attend from `query` to `key` and `value`. A query that may see no key gathers zeros.

        For self-attention with a cache, `keys` in the shapes below is its `max_length`.

        Args:
            query: `(*batch, queries, embed_dim)`.
            key: `(*batch, keys, kdim)`; by default `query`.
            value: `(*batch, keys, vdim)`; by default `key`.
            mask: True where a query may see a key: `(queries, keys)`, `(*batch, queries, keys)` or
                `(*batch, heads, queries, keys)`. Any axis may have size 1.
            key_mask: `(*batch, keys)`, false where a key is padding. Within `nn.decoding`,
                self-attention takes that of the new tokens alone: `(*batch, queries)`.
            bias: Added to the logits; shaped like `mask`. One for each head that all examples
                share is `(1, heads, queries, keys)`.
            is_causal: Let no query see a later key.
            positions: For `rotary`, if the queries and keys do not simply count up from 0, or
                from the cache's length: `(queries,)` or `(*batch, queries)`.
            window: For this call, in place of the layer's own.
            implementation: Likewise.
        """
        span = self._checked_window(window) or self._window
        kernel = self._checked_implementation(implementation) or self._implementation
        dropout = self.dropout if getattr(self.dropout, "training", True) else None
        if kernel == "cudnn" and dropout is not None:
            fix = 'jax.nn.dot_product_attention has none. Use "xla", or call eval().'
            raise mismatch(self, 'no dropout with implementation="cudnn"', describe(dropout), fix)
        is_cross = key is not None and key is not query
        query, key, value = self._checked_inputs(query, key, value)
        cache = self._checked_cache(query.shape[:-2], is_cross)
        is_by_position = is_causal or span is not None or self.rotary is not None
        is_new_memory = is_cross and isinstance(cache, TokenCache)
        if is_new_memory and not is_by_position and not may_reshape(self):
            cache = None  # no cache of the memory's size can be made here, so project it each time
        is_appended = cache is not None and not is_cross
        q = self._heads(self.q_proj(query))
        *batch, queries, heads, _ = q.shape
        keys = key.shape[-2] if cache is None or is_cross else cache.max_length
        if key_mask is not None:
            key_mask = checked_mask(self, key_mask, "key_mask")
            is_of_new = is_appended and isinstance(cache, TokenCache)
            check_shape(self, "a key_mask", key_mask, (*batch, queries if is_of_new else keys))
        masks, bias = self._mask_and_bias(mask, bias, (*batch, heads, queries, keys), is_appended)

        def project() -> tuple[Array, Array]:
            return self._heads(self.k_proj(key)), self._heads(self.v_proj(value))

        is_sound: Any = True
        if cache is not None and is_cross:
            cache, is_sound = recalled(self, key, value, key_mask, project)
            k, v = cache.keys, cache.values
            key_mask = cache.is_real if key_mask is None else key_mask
        else:
            k, v = project()
        reach = Reach(is_causal, span, None if cache is None else cache.length)
        if isinstance(cache, TokenCache):
            new = jnp.ones((*batch, queries), bool) if key_mask is None else key_mask
            key_mask = cache.is_real_after(new)
            if span is not None:
                reach = reach._replace(places=key_mask.cumsum(-1))
            if self.rotary is not None and positions is None:
                positions = cache.places_of(new)
        q, k = self._rotated(q, k, positions, reach.start, is_appended)
        if key_mask is not None:
            masks.append(key_mask[..., None, None, :])

        is_shown = is_recorded(self, "weights")
        gather = functools.partial(
            attend,
            q,
            bias=bias,
            reach=reach,
            scale=self._scale,
            dropout=dropout,
            implementation=kernel,
            show=functools.partial(record, self, "weights") if is_shown else None,
        )
        if cache is not None and not is_cross:
            before = cache.keys, cache.values, cache.length
            is_sound = has_room(cache, queries)
            cache.append(k, v)
            k, v = (sharded_like(cast(x, q.dtype), k) for x in (cache.keys, cache.values))
            try:
                gathered = gather(k, v, masks=[*masks, jnp.arange(keys) < cache.length])
            except Exception:  # such as JAX's refusal of a kernel that this machine lacks
                cache.keys, cache.values, cache.length = before
                raise
        else:
            gathered = gather(cast(k, q.dtype), cast(v, q.dtype), masks=masks)
        if isinstance(cache, TokenCache) and key_mask is not None:
            cache.is_real = key_mask
        elif isinstance(cache, MemoryCache):
            cache.length += queries
            self.cache = cache
        if isinstance(is_sound, jax.core.Tracer):  # not every compiled program can raise
            gathered = jnp.where(is_sound, gathered, jnp.nan)
        return self.out_proj(gathered.reshape(*batch, queries, heads * self.head_dim))

    def _checked_inputs(self, query: Any, key: Any, value: Any) -> tuple[Array, Array, Array]:
        key = query if key is None else key
        value = key if value is None else value
        embed_dim, kdim, vdim = self.input_sizes
        query = checked_input(self, query, "queries", embed_dim, name="a query")
        key = checked_input(self, key, "keys", kdim, name="a key")
        value = checked_input(self, value, "keys", vdim, name="a value")
        check_shape(self, "a key", key, query.shape[:-2] + key.shape[-2:])
        check_shape(self, "a value", value, (*key.shape[:-1], vdim))
        return query, key, value

    def _checked_cache(self, batch: tuple[int, ...], is_cross: bool) -> Any:
        if (cache := self.cache) is None:
            return None
        if is_cross and not isinstance(cache, TokenCache | MemoryCache):
            fix = "Each call would store them again. Use nn.decoding, which caches a memory."
            raise mismatch(self, "self-attention, since it has a cache", "other keys", fix)
        if not is_cross and isinstance(cache, MemoryCache):
            fix = "One cache cannot serve both. Give self-attention a layer of its own."
            raise mismatch(self, "the memory that it has cached", "no key", fix)
        check_length(cache)
        if cache.keys.shape[:-3] != batch:
            expected = f"the batch shape of its cache, {cache.keys.shape[:-3]}"
            raise mismatch(self, expected, batch, "Pass batch_shape to nn.decoding or init_cache.")
        return cache

    def _heads(self, x: Float[Array, "*axes features"]) -> Float[Array, "*axes heads head_dim"]:
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.head_dim, self.head_dim)

    def _rotated(
        self, q: Array, k: Array, positions: Any, start: Any, is_appended: bool
    ) -> tuple[Array, Array]:
        if self.rotary is None:
            if positions is not None:
                raise mismatch(self, "no positions, since it has no rotary", describe(positions))
            return q, k
        if positions is not None:
            return self.rotary(q, positions), self.rotary(k, positions)
        places = jnp.arange(q.shape[-3]) + (0 if start is None else start)
        key_places = places if is_appended else jnp.arange(k.shape[-3])
        return self.rotary(q, places), self.rotary(k, key_places)

    def _mask_and_bias(
        self, mask: Any, bias: Any, shape: tuple[int, ...], is_appended: bool
    ) -> tuple[list[Array], Array | None]:
        """Each with an axis of heads, and the mask in a list that may be empty."""
        masks = []
        if mask is not None:
            masks.append(self._per_head("a mask", checked_mask(self, mask, "mask"), shape))
        if bias is None:
            return masks, None
        bias = checked_input(self, bias, name="bias")
        if not jnp.issubdtype(bias.dtype, jnp.floating):
            raise mismatch(self, "a floating bias", describe(bias), "Pass booleans as `mask`.")
        heads, _, keys = shape[-3:]
        if 3 <= bias.ndim == len(shape) - 1 and bias.shape[-3] == heads != 1:
            fix = "For a bias of each head pass bias[None]; for one of each example, bias[:, None]."
            raise mismatch(self, "a bias whose heads cannot be taken for a batch", bias.shape, fix)
        if is_appended and bias.shape[-1:] == (1,) and keys != 1:
            expected = f"a bias for all {keys} positions of its cache"
            raise mismatch(self, expected, bias.shape, "The queries start at cache.length.")
        return masks, self._per_head("a bias", bias, shape)

    def _per_head(self, name: str, array: Array, shape: tuple[int, ...]) -> Array:
        """`array` with an axis of heads. Its rank tells, so a batch axis is never taken for one."""
        without_heads = shape[:-3] + shape[-2:]
        for form in shape[-2:], without_heads, shape:
            pairs = zip(array.shape, form, strict=False)
            if array.ndim == len(form) and all(size in (1, full) for size, full in pairs):
                return array if form is shape else array[..., None, :, :]
        expected = f"{name} of shape {shape[-2:]}, {without_heads} or {shape}"
        raise mismatch(self, expected, array.shape, "Any axis may have size 1.")
