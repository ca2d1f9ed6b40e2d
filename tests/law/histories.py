"""Histories: one jitted function, called again and again, with edits between the calls.

Each is run twice in step, once with objmod's jit and loop and once with Python's own.
"""

import functools
import gc
import random
from typing import NamedTuple

import jax

import objmod as om
from tests.law import notebook

# An expression for some modules, and a way to change each of its links. `m` is any module.
ROUTES = {
    "[model]": ["model = m"],
    "[helper()]": ["hidden = m", "helper = variable(m)[0]", "def helper(): return hidden"],
    "[getter()]": ["setter(m)", "getter, setter = variable(m)"],
    "[trainer.model]": ["trainer.model = m", "trainer = Trainer(m)"],
    "[trainer.current]": ["trainer.model = m", "trainer = Trainer(m)"],
    "[trainer.spare]": ["trainer.spare = m", "trainer.spare = None"],
    "[trainer.default]": [
        "Trainer.default = m",
        "trainer.default = m",
        "vars(trainer).pop('default', None)",
    ],
    "[trainer.parts.stages[0]['net']]": [
        "trainer.parts.stages[0]['net'] = m",
        "trainer.parts.stages[0] = {'net': m}",
        "trainer.parts.stages = [{'net': m}]",
        "trainer.parts = Trainer(m).parts",
    ],
    "trainer.heads[-2:]": ["trainer.heads.append(m)", "del trainer.heads[-1:]"],
    "[run['model']]": ["run['model'] = m", "run = {'model': m, 'epoch': n}", "run['epoch'] = n"],
    "[run.get('best')]": ["run['best'] = m", "run.pop('best', None)"],
    "layers[-2:]": ["layers.append(m)", "layers.reverse()", "layers.clear()", "layers = [m]"],
    "helpers_layers()[:2]": ["more_layers.insert(0, m)", "more_layers.clear()"],
    "[slotted.model]": ["slotted.model = m"],
    "[script.model]": ["script.model = m"],
    "[sealed.inside.model]": ["sealed.inside.model = m", "sealed.inside = Trainer(m)"],
    "[argument]": ["given = m", "given = new_unit(n)", "given = om.clone(given)"],
    "[static.model]": ["holder.model = m", "holder = Trainer(m)"],
    "[function()]": ["hidden = m"],
    "[held['model']]": ["bound['model'] = m"],
}
# An expression for a number that is not in any module, and the ways to change it.
SETTINGS = {
    "config.rate": ["config.rate = n", "config = types.SimpleNamespace(rate=n)"],
    "trainer.rate": ["trainer.rate = n", "trainer = Trainer(m)", "trainer.rate = n / 2"],
    "trainer.limit": ["Trainer.limit = n", "trainer.limit = n", "vars(trainer).pop('limit', 0)"],
    "(3 if trainer.is_on else 4)": ["trainer.is_on = n % 2 == 0", "trainer.is_on = [0] * (n % 2)"],
    "trainer.scaled()": [
        "trainer.rate = n",
        "Trainer.scaled = lambda self, n=n: n",
        "Trainer.scaled = lambda self: factor",
        "trainer.scaled = variable(n)[0]",
    ],
    "trainer.mean": ["trainer.mean = NUMBERS[n]", "trainer.mean = n"],
    "float(trainer.taps[1])": ["trainer.taps[1] = n", "trainer.taps = np.full(2, n)"],
    "options.get('beta', 1)": ["options['beta'] = n", "options.pop('beta', 0)", "options['x'] = n"],
    "sum(weights)": ["weights.append(n)", "weights[:1] = [n]", "weights = [n]"],
    "rates[trainer.task]": ["trainer.task = 'ab'[n % 2]", "rates['ab'[n % 2]] = n"],
    "getattr(config, f'r{factor % 2}', 0)": ["setattr(config, f'r{n % 2}', n)", "factor = n"],
    "schedule()": ["schedule = variable(n)[0]", "schedule = lambda: factor", "factor = n"],
    "ticked()": ["trainer.ticks = n"],
    "static.rate": ["holder.rate = n", "holder = Trainer(m)"],
    "units[0].bonus()": ["Unit.bonus = lambda self, n=n: n", "Unit.extra = n"],
}
# How the code comes to evaluate such an expression. Several of these may be nested.
DEPTHS = [
    "(lambda: {})()",
    "through(lambda: {})",
    "Relay(lambda: {})()",
    "jit(lambda: {})()",
    "inner(lambda: {})",
    "[{} for _ in range(1)][0]",
]
EDITS = [
    "m.w = NUMBERS[n]",
    "m.scale = n",
    "m.child = new_unit(n)",
    "m.child = None",
    "m.child = None if m is units[3] else units[3]; units[3].child = None",
    "m.act = lambda: factor",
    "m.act = lambda: config.rate",
    "m.act = variable(n)[0]",
    "om.freeze(m, 'w')",
    "om.unfreeze(m)",
    "factor = n",
    "offset = n",
    "config.rate = n",
    "units[n % 4] = new_unit(n)",
    "collect()",
]
# Callbacks and rules are compiled anew for each trace, so they are the rarer.
USES = {"Unit.show": 40, "called": 30, "tallied": 10, "snapshot": 10, "looped": 6}
USES |= {"on_host": 2, "slope": 2}
CALLS = {
    "step(given, holder, lambda: hidden)": 5,
    "step(given, holder, helper)": 3,
    "jit(functools.partial(body, bound))(given, holder, helper)": 2,
    "body(bound, given, holder, helper)": 1,  # for the loops' own cache
}
BODY = """
def body(held, argument, static, function):
    shown = [use(unit) for use, found in [{parts}] for unit in found if unit]
    return sum(shown, [offset, {settings}])
step = jit(functools.partial(body, bound))
"""


class History(NamedTuple):
    definition: str
    call: str
    edits: list[list[tuple[str, int, int]]]  # before each call: a line, and its `m` and `n`

    def __str__(self):
        lines = [self.definition]
        for edits in self.edits:
            lines += [f"m, n = units[{m}], {n}; {line}" for line, m, n in edits] + [self.call]
        return "\n".join(lines)


def history(seed):
    rng = random.Random(seed)

    def weighted(table):
        return rng.choices([*table], [*table.values()])[0]

    routes, call = rng.sample([*ROUTES], rng.choice([1, 1, 2])), weighted(CALLS)
    parts = ", ".join(f"({weighted(USES)}, {route})" for route in routes)
    settings, expressions = rng.sample([*SETTINGS], rng.choice([1, 2])), []
    for expression in settings:
        for depth in rng.choices(DEPTHS, k=rng.randrange(3)):
            expression = depth.format(expression)
        expressions.append(expression)
    definition = BODY.format(parts=parts, settings=", ".join(expressions))
    links = [line for route in routes for line in ROUTES[route]]
    changes = [line for setting in settings for line in SETTINGS[setting]]

    def edit():
        return rng.choice(rng.choice([links, changes, EDITS])), rng.randrange(4), rng.randrange(10)

    edits = [[edit() for _ in range(rng.choice([0, 1, 1, 2]))] for _ in range(rng.randint(3, 5))]
    return History(definition, call, [[], *edits])


compiled = functools.lru_cache(maxsize=1024)(functools.partial(compile, filename="<history>"))


def start(definition, jit, loop):
    namespace = notebook.NAMES | {"__name__": "history", "functools": functools}
    namespace |= {"jit": jit, "loop": loop, "collect": gc.collect}
    namespace["Unit"] = type("Unit", (notebook.Unit,), {})  # since a history edits the class
    exec(compiled(notebook.SCRIPT, mode="exec"), namespace)
    exec(compiled(definition, mode="exec"), namespace)
    return namespace


def observe(namespace, call):
    result = [float(x) for x in eval(compiled(call, mode="eval"), namespace)]
    jax.effects_barrier()
    units = [*namespace["units"], namespace["given"]]
    return (
        result,
        [(int(unit.calls), int(unit.tally.count)) for unit in units],
        namespace["trainer"].ticks,
    )


def check(history):
    eager = start(history.definition, lambda fn: fn, notebook.python_loop)
    ours = start(history.definition, om.filter_jit, om.filter_fori_loop)
    for turn, edits in enumerate(history.edits):
        for namespace in (eager, ours):
            for line, m, n in edits:
                namespace |= {"m": namespace["units"][m], "n": n}
                exec(compiled(line, mode="exec"), namespace)
                del namespace["m"]
        found, expected = observe(ours, history.call), observe(eager, history.call)
        assert found == expected, f"Call {turn} gave {found}, not {expected}, in\n{history}"
