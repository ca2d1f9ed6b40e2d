"""Whatever a jitted function reads from outside is watched, and nothing else is.

Most cases are a script with a function `read()`, and an edit. The reference is `read()` itself.
"""

import dis
import sys
import textwrap

import jax.numpy as jnp
import pytest

import objmod as om
from objmod.core.closures.bytecode import is_known
from tests.transforms.warming import is_slow, twice

PRELUDE = """
import argparse, collections, contextlib, copy, dataclasses, enum, functools, operator, os, sys
import contextvars, threading, types, typing, weakref
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, optax
import objmod as om
from objmod import nn

class Holder:
    def __init__(self, **fields):
        self.__dict__.update(fields)

s = Holder(rate=1, other=5)
"""

# Each is a script, and then after `---` an edit that changes what `read()` gives.
SEEN = {
    "an attribute": "def read(): return s.rate\n---\ns.rate = 2",
    "an int to an equal flag": "def read(): return s.rate is True\n---\ns.rate = True",
    "the sign of zero": """
        s.rate = 0.0
        def read(): return str(s.rate)[0] == '-'
        ---
        s.rate = -0.0""",
    "an attribute of an array": """
        class Length(np.ndarray): ...
        q = np.ones(5000).view(Length); q.unit = 1
        def read(): return sum(map(lambda x: x.unit, [q]))
        ---
        q.unit = 2""",
    "a global of an array's method": """
        class Length(np.ndarray):
            def unit(self): return n
        n, q = 1, np.ones(2).view(Length)
        def read(): return q.unit()
        ---
        n = 2""",
    "a masked array's mask": """
        m = np.ma.array([1, 2], mask=False)
        def read(): return int(m.sum())
        ---
        m[0] = np.ma.masked""",
    "a plain array for a masked one": """
        m = np.ma.array([1, 2], mask=[True, False])
        def read(): return int(m.sum())
        ---
        m = m.data""",
    "a poly1d": "p = np.poly1d([1, 2])\ndef read(): return int(p(2))\n---\np[0] = 5",
    "a polynomial": """
        p = np.polynomial.Chebyshev([1, 2])
        def read(): return int(p(2))
        ---
        p.coef[0] = 5""",
    "a new subclass": """
        def read(): return len(Holder.__subclasses__())
        ---
        class Other(Holder): ...""",
    "a helper's global": "n = 1\ndef get(): return n\ndef read(): return get()\n---\nn = 2",
    "a global that hides a builtin": "def read(): return abs(-1)\n---\nabs = lambda x: 7",
    "a local alias": "def read():\n t = s\n u = t\n return u.rate\n---\ns.rate = 2",
    "a result of a helper": "def get(): return s\ndef read(): return get().rate\n---\ns.rate = 2",
    "a keyword argument": "def f(*, c): return c.rate\ndef read(): return f(c=s)\n---\ns.rate = 2",
    "starred arguments": """
        def f(*a, **k): return a[0].rate + k['c'].other
        def read(): return f(*[s], **{'c': s})
        ---
        s.other = 2""",
    "a default": "def f(c=s): return c.rate\ndef read(): return f()\n---\ns.rate = 2",
    "new defaults": "def f(n=1): return n\ndef read(): return f()\n---\nf.__defaults__ = (2,)",
    "new code": "def f(): return 1\ndef read(): return f()\n---\nf.__code__ = (lambda: 2).__code__",
    "a function's attribute": "def f(): ...\nf.n = 1\ndef read(): return f.n\n---\nf.n = 2",
    "a conditional expression": "def read(): return (s if s.other else None).rate\n---\ns.rate = 2",
    "a list that the code makes": "def read(): return [s][0].rate\n---\ns.rate = 2",
    "a comprehension": "def read(): return sum([x.rate for x in (s, s)])\n---\ns.rate = 2",
    "a generator": "def g(): yield s\ndef read(): return next(g()).rate\n---\ns.rate = 2",
    "an inner function": "def read():\n c = s\n return (lambda: c.rate)()\n---\ns.rate = 2",
    "an object that the code makes": "def read(): return Holder(c=s).c.rate\n---\ns.rate = 2",
    "an attribute that the code assigns": """
        t = Holder(c=None)
        def read():
            t.c = s
            found, t.c = t.c.rate, None
            return found
        ---
        s.rate = 2""",
    "a transform's argument": """
        def read(): return om.filter_grad(lambda x, c: x * c.rate)(1.0, s)
        ---
        s.rate = 2""",
    "a loop's body": """
        def read(): return om.filter_fori_loop(0, 2, lambda i, x: x + s.rate, 0)
        ---
        s.rate = 2""",
    "an inner jitted function": """
        inner = om.filter_jit(lambda: s.rate)
        inner()
        def read(): return inner()
        ---
        s.rate = 2""",
    "a function in JAX's wrapper": """
        slope = jax.grad(lambda x: x * s.rate)
        def read(): return slope(1.0)
        ---
        s.rate = 2""",
    "a schedule in an optimizer": """
        tx = optax.sgd(lambda count: s.rate)
        def read(): return tx.update(jnp.ones(()), tx.init(1.0))[0]
        ---
        s.rate = 2""",
    "another optimizer": """
        s.tx = optax.sgd(1.0)
        def read(): return s.tx.update(1.0, s.tx.init(1.0))[0]
        ---
        s.tx = optax.sgd(2.0)""",
    "a decorated method": """
        def logged(f):
            @functools.wraps(f)
            def wrapper(*args, **kwargs): return f(*args, **kwargs)
            return wrapper
        Holder.get = logged(lambda self: self.rate)
        def read(): return s.get()
        ---
        s.rate = 2""",
    "a decorator that names self": """
        def logged(f):
            return lambda self, *args, **kwargs: f(self, 0, *args, **kwargs)
        Holder.get = logged(lambda self, _, c, *, d: c.rate + d.other)
        def read(): return s.get(s, d=s)
        ---
        s.other = 2""",
    "many starred arguments": """
        def f(n, *args): return f(n - 1, 0, *args) if n else args[-1].rate
        def read(): return f(7, s)
        ---
        s.rate = 2""",
    "a partial of a partial": """
        def read():
            f = lambda a, b, c: c.rate
            for x in (0, 0, s):
                f = functools.partial(f, x)
            return f()
        ---
        s.rate = 2""",
    "a base's constructor": """
        class A:
            def __init__(self): self.n = self.first()
        class B(A):
            def __init__(self): super().__init__()
            def first(self): return s.rate
        b = B()
        def read(): return type([b][0])().n
        ---
        s.rate = 2""",
    "an event": "e = threading.Event()\ndef read(): return e.is_set()\n---\ne.set()",
    "a backward rule": """
        f = jax.custom_vjp(lambda x: x)
        def scale(): return s.rate
        f.defvjp(lambda x: (x, None), lambda _, g: (g * scale(),))
        def read(): return jax.grad(f)(1.0)
        ---
        s.rate = 2""",
    "a partial": """
        f = functools.partial(lambda c: c.rate, s)
        def read(): return f()
        ---
        s.rate = 2""",
    "a partial's keyword": """
        f = functools.partial(lambda n: n, n=1)
        def read(): return f()
        ---
        f.keywords['n'] = 2""",
    "a partial that the code makes": """
        def read(): return functools.partial(lambda c: c.rate, s)()
        ---
        s.rate = 2""",
    "a property": "Holder.p = property(lambda x: x.rate)\ndef read(): return s.p\n---\ns.rate = 2",
    "a cached property": """
        class C:
            @functools.cached_property
            def p(self): return s.rate
        c = C()
        def read(): return c.p
        ---
        s.rate = 2; del c.p""",
    "a descriptor": """
        class D:
            def __get__(self, owner, cls): return owner.rate
        Holder.d = D()
        def read(): return s.d
        ---
        s.rate = 2""",
    "a class attribute": "Holder.n = 1\ndef read(): return s.n\n---\nHolder.n = 2",
    "an attribute that hides it": "Holder.n = 1\ndef read(): return s.n\n---\ns.n = 2",
    "a subclass that hides it": """
        Holder.n, t = 1, type('Sub', (Holder,), {})()
        def read(): return t.n
        ---
        type(t).n = 2""",
    "a class method": """
        class C:
            n = 1
            @classmethod
            def get(cls): return cls.n
        def read(): return C().get()
        ---
        C.n = 2""",
    "a static method": """
        Holder.get = staticmethod(lambda c: c.rate)
        def read(): return Holder.get(s)
        ---
        s.rate = 2""",
    "a constructor": """
        class C:
            def __init__(self): self.n = s.rate
        def read(): return C().n
        ---
        s.rate = 2""",
    "super": """
        class A(Holder):
            def get(self): return self.rate
        class B(A):
            def get(self): return super().get()
        b = B(rate=1)
        def read(): return b.get()
        ---
        b.rate = 2""",
    "type(self)": "Holder.n = 1\ndef read(): return type(s).n\n---\nHolder.n = 2",
    "a method": "Holder.f = lambda x: 1\ndef read(): return s.f()\n---\nHolder.f = lambda x: 2",
    "an operator": "Holder.__neg__ = lambda x: x.rate\ndef read(): return -s\n---\ns.rate = 2",
    "a call": "Holder.__call__ = lambda x: x.rate\ndef read(): return s()\n---\ns.rate = 2",
    "truth": """
        Holder.__bool__ = lambda x: x.rate > 1
        def read(): return 2 if s else 1
        ---
        s.rate = 2""",
    "a context manager": """
        @contextlib.contextmanager
        def using(c): yield c.rate
        def read():
            with using(s) as n: return n
        ---
        s.rate = 2""",
    "a slot": """
        class C: __slots__ = ('n',)
        c = C(); c.n = 1
        def read(): return c.n
        ---
        c.n = 2""",
    "an absent attribute": "def read(): return getattr(s, 'n', 1)\n---\ns.n = 2",
    "one of an object passed on": "def read(): return hasattr([s][0], 'n')\n---\ns.n = 2",
    "a computed name": "def read(): return getattr(s, 'ra' + 'te'.lower())\n---\ns.rate = 2",
    "vars": "def read(): return sum(vars(s).values())\n---\ns.n = 2",
    "attrgetter": "def read(): return operator.attrgetter('rate')(s)\n---\ns.rate = 2",
    "a stored attrgetter": """
        f = operator.attrgetter('rate')
        def read(): return f(s)
        ---
        s.rate = 2""",
    "a template": "def read(): return int('{0.rate}'.format(s))\n---\ns.rate = 2",
    "a text": """
        Holder.__str__ = lambda x: str(x.rate)
        def read(): return int(f'{s}')
        ---
        s.rate = 2""",
    "eval": "def read(): return eval('s.rate')\n---\ns.rate = 2",
    "globals": "n = 1\ndef read(): return globals()['n']\n---\nn = 2",
    "a copy": "def read(): return copy.deepcopy(s).rate\n---\ns.rate = 2",
    "asdict": """
        C = dataclasses.make_dataclass('C', ['n'])
        c = C(C(1))
        def read(): return dataclasses.asdict(c)['n']['n']
        ---
        c.n.n = 2""",
    "a pytree": """
        C = jax.tree_util.register_dataclass(dataclasses.make_dataclass('C', ['n'], eq=False))
        c = C(1)
        def read(): return jax.tree.leaves(c)[0]
        ---
        c.n = 2""",
    "a named tuple": """
        C = collections.namedtuple('C', 'n')
        s.c = C(1)
        def read(): return s.c.n
        ---
        s.c = C(2)""",
    "a namespace": "c = argparse.Namespace(n=1)\ndef read(): return [c][0].n\n---\nc.n = 2",
    "a dict with attributes": """
        class C(dict): __getattr__ = dict.__getitem__
        c = C(n=1)
        def read(): return c.n
        ---
        c['n'] = 2""",
    "__getattr__": """
        class C(Holder):
            def __getattr__(self, name): return self.table[name]
        c = C(table={'n': 1})
        def read(): return c.n
        ---
        c.table['n'] = 2""",
    "a UserDict": "c = collections.UserDict(n=1)\ndef read(): return c['n']\n---\nc['n'] = 2",
    "a subclass of one": """
        c = type('C', (collections.UserDict,), {})(n=1)
        def read(): return c.get('n')
        ---
        c['n'] = 2""",
    "a read-only dict": """
        d = {'n': 1}; c = types.MappingProxyType(d)
        def read(): return c['n']
        ---
        d['n'] = 2""",
    "a proxy": "c = weakref.proxy(s)\ndef read(): return c.rate\n---\ns.rate = 2",
    "an absent item": "d = {}\ndef read(): return d.get('n', 1)\n---\nd['n'] = 2",
    "membership": "d = {1}\ndef read(): return 2 in d\n---\nd.add(2)",
    "a length": "d = [1]\ndef read(): return len(d)\n---\nd.append(2)",
    "the last item": "d = [1]\ndef read(): return d[-1]\n---\nd.append(2)",
    "a slice": "d = [1, 2]\ndef read(): return sum(d[1:])\n---\nd[1] = 3",
    "a long list": "d = [1.0] * 500\ndef read(): return sum(d)\n---\nd[400] = 3.0",
    "an item of a data set": "d = [1] * 5000\ndef read(): return d[s.other]\n---\nd[5] = 2",
    "a dict's order": """
        d = {'a': 1, 'b': 2}
        def read(): return [*d.values()][0]
        ---
        d['a'] = d.pop('a')""",
    "an object as a key": """
        t = Holder(rate=2); d = {s: 1, t: 2}; c = Holder(key=s)
        def read(): return d[c.key]
        ---
        c.key = t""",
    "an identity": "t = Holder(); s.c = t\ndef read(): return s.c is t\n---\ns.c = Holder()",
    "an enum": "E = enum.Enum('E', 'a b'); s.e = E.a\ndef read(): return s.e.value\n---\ns.e = E.b",
    "a small array's values": "s.a = np.ones(3)\ndef read(): return jnp.sum(s.a)\n---\ns.a[0] = 5",
    "a large array": "s.a = np.ones(900)\ndef read(): return s.a[0]\n---\ns.a = np.zeros(900)",
    "a JAX array": "s.a = jnp.ones(3)\ndef read(): return s.a.sum()\n---\ns.a = jnp.zeros(3)",
    "a Python module": """
        sys.modules['knobs'] = knobs = types.ModuleType('knobs'); knobs.n = 1
        def read():
            from knobs import n
            return n
        ---
        knobs.n = 2""",
    "a class pattern": """
        def read():
            match s:
                case Holder(rate=1): return 1
            return 2
        ---
        s.rate = 2""",
    "a positional pattern": """
        Holder.__match_args__ = ('rate',)
        def read():
            match s:
                case Holder(n): return n
        ---
        s.rate = 2""",
    "a class body": "n = 1\ndef read():\n class C: m = n\n return C.m\n---\nn = 2",
    "an exception's handler": """
        def read():
            try: return s.absent
            except AttributeError: return s.rate
        ---
        s.rate = 2""",
    "a module's method": """
        class M(om.Module):
            def __call__(self): return 1
        m = nn.Sequential(M()).layers[0]
        def read(): return m()
        ---
        M.__call__ = lambda self: 2""",
    "a method of a layer's child": """
        class M(om.Module):
            def __call__(self, x): return self.helper()
            def helper(self): return s.rate
        m = nn.Sequential(M())
        def read(): return m(0)
        ---
        s.rate = 2""",
    "a method that only a layer names": """
        class Cell(om.Module):
            def __call__(self, x, state): return state
            def initial_state(self, *_, **__): return jnp.float32(s.rate)
        m = nn.RNN(Cell())
        def read(): return m(jnp.ones((1, 1)))[0].sum()
        ---
        s.rate = 2""",
    "a method that a subclass gains": """
        class M(nn.Identity): ...
        m = M()
        def read(): return m(1)
        ---
        M.__call__ = lambda self, x: 2""",
    "a class that `type` makes": """
        m = type('M', (om.Module,), {'__call__': lambda self: s.rate})()
        def read(): return m()
        ---
        s.rate = 2""",
    "a module's class attribute": """
        class M(om.Module):
            n = 1
            def __call__(self): return self.n
        m = M()
        def read(): return m()
        ---
        M.n = 2""",
    "an opaque field's contents": """
        class M(om.Module):
            c: object = om.field(opaque=True)
            def __call__(self): return self.c.rate
        m = M(s)
        def read(): return m()
        ---
        s.rate = 2""",
    "a stored function": """
        m = nn.Sequential(lambda x: s.rate)
        def read(): return m(0)
        ---
        s.rate = 2""",
    "an Equinox child's method": """
        class E(eqx.Module):
            def __call__(self, x): return s.rate
        m = nn.Sequential(E())
        def read(): return m(0)
        ---
        s.rate = 2""",
    "an Equinox layer's function": """
        m = eqx.nn.Lambda(lambda x: s.rate)
        def read(): return m(0)
        ---
        s.rate = 2""",
    "a hook": """
        m = om.intercept(nn.Sequential(nn.Identity()), 'layers.0', lambda *_: s.rate)
        def read(): return m(0)
        ---
        s.rate = 2""",
    "a cached getter's result": """
        get = functools.cache(lambda: Holder(n=1))
        def read(): return get().n
        ---
        get().n = 2""",
    "a config with a long list": """
        c = {'classes': [0] * 100, **{f'k{n}': 1 for n in range(35)}}
        def read(): return (lambda k0, **_: k0)(**c)
        ---
        c['k0'] = 2""",
    "an ordered dict's order": """
        d = collections.OrderedDict(a=1, b=2)
        def read(): return [*d.values()][0]
        ---
        d.move_to_end('a')""",
    "a dict's view": """
        d = {'a': 1}; v = d.values()
        def read(): return sum(v)
        ---
        d['b'] = 2""",
    "a loop's items": """
        d = [s]
        def read():
         for x in d:
          if x.other: break
         return x.rate
        ---
        s.rate = 2""",
    "an item that the code adds": """
        d = []
        def read():
         d.append(s)
         for x in d: n = x.rate
         d.clear()
         return n
        ---
        s.rate = 2""",
    "either of two": """
        t = Holder(rate=1)
        def read(): return (None or s if t.rate else t).rate
        ---
        s.rate = 2""",
    "a cached dict": """
        get = functools.lru_cache(lambda: {'n': 1})
        def read(): return get()['n']
        ---
        get()['n'] = 2""",
    "an enum's value": """
        E = enum.Enum('E', {'a': [1]})
        def read(): return E.a.value[0]
        ---
        E.a.value[0] = 2""",
    "a context variable's default": """
        v = contextvars.ContextVar('v', default=s)
        def read(): return v.get().rate
        ---
        s.rate = 2""",
    "a schedule's boundaries": """
        b = [5]; f = optax.join_schedules([lambda _: 1, lambda _: 2], b)
        def read(): return f(3)
        ---
        b[0] = 1""",
    "a registered function": """
        f = functools.singledispatch(lambda x: 1)
        def read(): return f(0)
        ---
        f.register(int, lambda x: 2)""",
    "equal namespaces": """
        a, b = types.SimpleNamespace(n=1), types.SimpleNamespace(n=1)
        def read(): return a == b
        ---
        a.n = 2""",
    "a bytearray": """
        b = bytearray(1)
        def read(): return b[0]
        ---
        b[0] = 2""",
    "getattr as a value": """
        s.c = Holder(n=1)
        def read(): return functools.reduce(getattr, ['c', 'n'], s)
        ---
        s.c.n = 2""",
    "a singleton": """
        C = type('M', (type,), {'__call__': lambda cls: s})('C', (), {})
        def read(): return C().rate
        ---
        s.rate = 2""",
    "a class's item": """
        class C:
         def __class_getitem__(cls, name): return s.rate
        def read(): return C['n']
        ---
        s.rate = 2""",
    "a class's property": """
        class P:
         def __get__(self, _, cls): return cls.n
        Holder.n, Holder.p = 1, P()
        def read(): return Holder.p
        ---
        Holder.n = 2""",
    "the class of functions": """
        s.f = len
        def read(): return isinstance(s.f, (types.FunctionType, str))
        ---
        s.f = read""",
    "a list that the code resets": """
        s.seen = []
        def read():
         found, s.seen = len(s.seen), []
         return found + s.rate
        ---
        s.rate = 2""",
    "a module's id": """
        s.m, other = nn.Identity(), nn.Identity(); d = {id(s.m): 1, id(other): 2}
        def read(): return d[id(s.m)]
        ---
        s.m = other""",
}

# Each is a script, and an edit that must leave the function on its warm path.
UNSEEN = {
    "another attribute": "def read(): return s.rate\n---\ns.other = 2; s.new = 3",
    "an equal number": "s.rate = 0.5\ndef read(): return s.rate\n---\ns.rate = 1 / 2",
    "an equal array": "s.a = np.ones(2)\ndef read(): return s.a[0]\n---\ns.a = np.ones(2)",
    "another item": """
        d = {'n': 1, 'm': 1}
        def read(): return d.get('n', 3)
        ---
        d['m'] = d['k'] = 2""",
    "an item that is not chosen": "d = {1: 1, 2: 2}\ndef read(): return d[s.rate]\n---\nd[2] = 3",
    "a copy of the holder": "def read(): return s.rate\n---\ns = Holder(rate=1)",
    "a name that an optimizer has too": """
        s.step, s.optimizer = 0, om.Optimizer(om.Shared(1.0), optax.sgd(0.1))
        def get(c): return c.optimizer.step
        def read(): return om.filter_grad(lambda x, c: x * c.rate)(1.0, s) + get(s)
        ---
        s.step += 1""",
    "the same, in a decorated method or a partial": """
        def logged(f):
            return lambda *args, **kwargs: f(*args, **kwargs)
        s.step, s.optimizer = 0, om.Optimizer(om.Shared(1.0), optax.sgd(0.1))
        Holder.get = logged(lambda self: self.optimizer.step)
        def read(): return s.get() + functools.partial(Holder.get, s)() + jnp.ones(1).size
        ---
        s.step += 1""",
    "what a constructor assigns": """
        class C:
            def __init__(self): self.other = 0
        c = C()
        def read(): return len(type([c][0]).__name__) + [s][0].rate
        ---
        c.other = s.other = 2""",
    "a method that is not called": """
        Holder.fit = lambda self: self.other
        def read(): return [s][0].rate
        ---
        s.other += 1""",
    "a log": "s.log = []\ndef read(): return s.log.append(0) or 1\n---\ns.log = [1, 2]",
    "a helper's log": """
        log = []
        def f(x): x.append(0)
        def read(): return f(log) or 1
        ---
        log.clear()""",
    "a counter": "def read():\n s.other += 1\n return 1\n---\ns.other = 0",
    "a counter in a dict": """
        d = {'n': 0}
        def read():
         d['n'] = d['n'] + 1
         return 1
        ---
        d['n'] = 7""",
    "a global counter": "n = 0\ndef read():\n global n\n n += 1\n return 1\n---\nn = 7",
    "an item beside a conditional": """
        d = {'a': 1, 'n': 0}
        def f(c, x): return c['a']
        def read(): return f(d or {}, 1 if s.rate else 2)
        ---
        d['n'] += 1""",
    "an item that a loop passes over": """
        d = {'a': 1, 'n': 0}
        def read(): return sum(d[k] for k in ('a', 'a'))
        ---
        d['n'] += 1""",
    "what is in the lists of a loop": """
        d = [[1], [2]]
        def read(): return sum([len(x) for x in d])
        ---
        d[0][0] = 5""",
    "a counter by get": """
        d = {}
        def read():
         d['n'] = d.get('n', 0) + 1
         return 1
        ---
        d['n'] = 7""",
    "a method in a library's decorator": """
        Holder.get = jax.named_call(lambda self: self.rate)
        def read(): return s.get()
        ---
        s.other = 2""",
    "what a callback reads": """
        Holder.note = lambda self: self.other
        def read(): return jax.debug.callback(s.note) or jax.debug.callback(lambda: s.other) or 1
        ---
        s.other = 2""",
}


def parts_of(case):
    script, edit = textwrap.dedent(case).split("\n---\n")
    return PRELUDE + script, edit


def as_script(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


@pytest.fixture(params=["script", "installed"])
def load(request, install, monkeypatch):
    monkeypatch.setitem(sys.modules, "knobs", None)
    return as_script if request.param == "script" else lambda text: vars(install("project", text))


@pytest.mark.full_run(but=["script", "a helper's global", "a method"])
@pytest.mark.parametrize("name", SEEN)
def test_a_change_to_what_the_code_reads_is_seen(name, load):
    script, edit = parts_of(SEEN[name])
    namespace = load(script)
    read = namespace["read"]
    jitted = om.filter_jit(read)
    before = jitted()  # some of these fill a cache, which makes one more trace
    assert twice(jitted) == [before] * 2 == [read()] * 2
    exec(edit, namespace)
    after = jitted()
    assert twice(jitted) == [after] * 2 == [read()] * 2 != [before] * 2


@pytest.mark.parametrize("name", UNSEEN)
def test_a_change_to_anything_else_costs_nothing(name, load):
    script, edit = parts_of(UNSEEN[name])
    namespace = load(script)
    jitted = om.filter_jit(namespace["read"])
    jitted()
    exec(edit, namespace)
    assert not is_slow(jitted)
    assert jitted() == namespace["read"]()


def test_a_method_of_one_of_our_layers_can_be_replaced(monkeypatch):
    model, jitted = om.nn.Sequential(om.nn.Identity()), om.filter_jit(lambda model: model(1))
    assert twice(jitted, model) == [1, 1]
    monkeypatch.setattr(om.nn.Identity, "__call__", lambda self, x: jnp.int32(2))
    assert twice(jitted, model) == [2, 2]


def test_a_rule_that_runs_only_after_the_trace_is_watched_too(load):
    namespace = load(parts_of(SEEN["a backward rule"])[0])
    slope = om.filter_grad(om.filter_jit(lambda x: namespace["f"](x)))
    for namespace["s"].rate in (1, 2):
        assert slope(jnp.float32(1)) == namespace["s"].rate


def test_every_instruction_that_takes_a_name_is_known():
    takes_names = {*dis.hasname, *dis.haslocal, *dis.hasfree}
    real = [name for name, code in dis.opmap.items() if code in takes_names and code < 256]
    assert len(real) > 15
    assert [x for x in real if not is_known(x) and not x.startswith("INSTRUMENTED_")] == []
