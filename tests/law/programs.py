"""Random programs, as Python source, so that closures and globals are real ones.

Each function takes a unit and a number `x`, and returns a number. `om` is objmod or the reference.
"""

import dataclasses
import itertools
import textwrap

from hypothesis import strategies as st

from tests.law.graphs import UNITS

DEPTH = 3

READS = ["x = {u}.recall(x)", "x = x + {u}.draw()"]
PARAMETER_USES = ["x = {u}.apply(x)", "x = {u}.apply(x)", "{u}.weight *= 0.9", "{u}.tilt()"]
STEADY_WRITES = ["{u}.count += 1", "{u}.taps.reverse()", "{u}.table['a'] *= 0.7"]
DATA_WRITES = ["{u}.total = {u}.total / 2 + x", "{u}.taps[-1] += x", "{u}.table['b'] = x * 0.6"]
RELINKS = ["{u}.children.reverse()", "{u}.sprout()"]
RESHAPES = [
    *RELINKS,
    "{u}.scale *= 0.5",
    "{u}.taps.append({u}.total / 3)",
    "{u}.table['c'] = {u}.total / 5",
]
# These change the structure only the first time, so the first step of a counted loop may do them.
DATA_GROWTH = [
    "x = x + {u}.table.setdefault('d', x * 0.3)",
    "{u}.table.setdefault('e', {u}.draw())",
]
PARAMETER_GROWTH = ["{u}.learn_slope()", "{u}.adopt()"]
EDITS = [*PARAMETER_USES[2:], *STEADY_WRITES, *RESHAPES, *["{u}.scale += 1"] * 3, "{u}.freeze()"]

GRADIENT = "x = squash(x + dx + weigh(dm))"
# {u} is a unit, {f} and {g} are functions, {stack} is a stacked unit, and {jit} is long-lived.
TRANSFORMS = {
    "jit": "x = {jit}({u}, x)",
    "jit of a method": "x = om.filter_jit(MethodType({f}, {u}))(x)",
    "donating jit": "x = om.filter_jit({f}, donate=True)({u}, x)",
    "checkpoint": "x = om.filter_checkpoint({f})({u}, x)",
    "eval_shape": "om.filter_eval_shape({f}, {u}, x)",
    "scan": (
        "x, ys = om.filter_scan(lambda x, t, u={u}: ({f}(u, x + t), x), x, spread(x), {flag})\n"
        "x = x + ys[1] / 3"
    ),
    "scan with a carried unit": (
        "(_, x), _ = om.filter_scan(lambda c, t: ((c[0], {f}(*c)), t), ({u}, x), spread(x), {flag})"
    ),
    "scan over a stack": "x, _ = om.filter_scan(lambda x, u: ({f}(u, x), x), x, {stack}, {flag})",
    "fori_loop": "x = om.filter_fori_loop(0, 2, lambda i, x, u={u}: {f}(u, x + i), x)",
    "while_loop": (
        "_, x = om.filter_while_loop(lambda c: (c[0] < 2) & ({u}.draw() < 0.8), "
        "lambda c, u={u}: (c[0] + 1, {f}(u, c[1])), (0, x))"
    ),
    "bounded while_loop": (
        "x = om.filter_while_loop(lambda x: {u}.draw() < 0.8, lambda x, u={u}: {f}(u, x), x, "
        "max_steps=2)"
    ),
    "cond": "x = om.filter_cond(x > 0.1, {f}, {g}, {u}, x)",
    "switch": (
        "index = (x > -0.4) * 1 + (x > 0.6) * 1\n"
        "x = om.filter_switch(index, [{f}, {g}, lambda u, x: x], {u}, x)"
    ),
    "vmap": "ys = om.filter_vmap({f}, (None, 0), rng={rng})({u}, spread(x))\nx = ys[0] + ys[1] / 3",
    "vmap over a stack": (
        "ys = om.filter_vmap({f}, 0, rng={rng})({stack}, spread(x))\nx = ys[0] + ys[1] / 3"
    ),
    "grad": "x, (dm, dx) = om.filter_value_and_grad({f}, (0, 1))({u}, x)\n" + GRADIENT,
    "vjp": "x, pull_back = om.filter_vjp({f}, {u}, x)\ndm, dx = pull_back(1.0)\n" + GRADIENT,
    "jacrev": "dm, dx = om.filter_jacrev({f}, (0, 1))({u}, x)\n" + GRADIENT,
    "jacfwd": "dm, dx = om.filter_jacfwd({f}, (0, 1))({u}, x)\n" + GRADIENT,
    "jvp": "x, dx = om.filter_jvp({f}, ({u}, x), (None, 0.5))\nx = squash(x + dx)",
    "hessian": "x = squash(x + om.filter_hessian({f}, 1)({u}, x))",
    # The first part of the state stands still, so the second is a polynomial, and solved exactly.
    "odeint": (
        "def field(y, t, u={u}):\n    return 0.0, 2 * t * {f}(u, y[0])\n"
        "x = {solver}(x, x / 3), [0, 1], writes={writes}{kind})[1][-1]"
    ),
}
JITS = {"jit", "jit of a method", "donating jit"}
WHILE_LOOPS = {"while_loop", "bounded while_loop"}
BY_DATA = {"cond", "switch", *WHILE_LOOPS}
COUNTED = {name for name in TRANSFORMS if name.startswith(("scan", "fori"))}
STAGED = BY_DATA | COUNTED
MAPS = {"vmap", "vmap over a stack"}
OF_PARAMETERS = {"grad", "vjp", "jacrev", "jacfwd"}
REVERSE_MODE = {"grad", "vjp", "jacrev", "hessian"}
# What is solved for that field: how the call begins, and its further options.
_ODE, _JUMP = "om.filter_odeint(field, ", "lambda y, _: (y[0], y[1] + y[0] / 4)"
EQUATIONS = [
    (_ODE, ""),
    (_ODE, f", breaks=[0.5], at_break={_JUMP}"),
    (_ODE, f", event=om.Event(lambda y, t: t - 0.4, {_JUMP})"),
    (_ODE, ", method='heun', steps=2"),
    ("om.filter_sdeint(field, lambda y, t: (0.0, 0.0), ", ", method='heun', steps=2, key=KEY"),
    ("along_a_path(om, field, ", ""),
]
WRITES = ["once", "once", "discard", "discard", "raise"]
NAMES = [*TRANSFORMS, "jit", "jit", "jit", "grad", "vmap"]


@dataclasses.dataclass(frozen=True)
class Program:
    """`make(*units)` in `source` gives the calls to make, in order.

    `may_raise` holds a phrase of each error that the program risks, but that the reference cannot
    foresee: it knows neither by which route a unit was reached, nor which values JAX batches,
    and it sees no write that leaves a value as it was.
    """

    source: str
    may_raise: frozenset[str]
    stacks: frozenset[int]

    def __repr__(self):
        return f"\n{self.source}"


class Writer:
    def __init__(self, draw, is_jit_disabled):
        self.is_jit_disabled = is_jit_disabled
        self.draw = draw
        self.serials = itertools.count()
        self.long_lived = []
        self.may_raise = set()
        self.stacks = set()

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def one_in(self, count):
        return self.pick([False] * (count - 1) + [True])

    def unit(self, around, needs_parameters=False):
        """An expression for a unit, inside the transforms `around`."""
        number, depth = self.pick(range(UNITS)), len(around)
        routes = [f"m{depth}", f"closed{number}", f"global{number}", f"method{number}()"]
        routes += [f"holder.unit{number}", f"m{max(depth - 1, 0)}"]
        at_risk = needs_parameters and OF_PARAMETERS & {*around}
        route = routes[0] if at_risk and not self.one_in(3) else self.pick([routes[0], *routes])
        if at_risk and route != routes[0]:
            self.may_raise.add("second route")
        return route + "".join(
            f".below({self.pick(range(3))})" for _ in range(self.pick([0, 0, 1, 2]))
        )

    def operation(self, around):
        """Mostly what is legal there."""
        is_mapped, is_staged = MAPS & {*around}, STAGED & {*around}
        options = [*READS, *READS, *PARAMETER_USES, *STEADY_WRITES]
        if not is_mapped or self.one_in(4):
            options += DATA_WRITES
        if not is_staged or self.one_in(4):
            options += RESHAPES
        if not BY_DATA & {*around} or self.one_in(4):
            growth = PARAMETER_GROWTH + DATA_GROWTH * (not is_mapped or self.one_in(4))
            options += growth * (3 if COUNTED & {*around} else 1)
        text = self.pick(options)
        if is_mapped and (text in DATA_WRITES + DATA_GROWTH or BY_DATA & {*around}):
            self.may_raise.add("differs between the lanes")
        return text.format(u=self.unit(around, text in PARAMETER_USES + RELINKS + PARAMETER_GROWTH))

    def function(self, around):
        """Its name, and its source unless it can be defined once and for all."""
        name, depth = f"f{next(self.serials)}", len(around)
        lines = [self.operation(around) for _ in range(self.pick([1, 2, 3]))]
        if depth < DEPTH and not self.one_in(3):
            lines.insert(self.pick(range(len(lines) + 1)), self.transform(around))
        if self.one_in(14):
            lines.append("raise Boom")
        body = textwrap.indent("\n".join([*lines, "return x"]), "    ")
        source = f"def {name}(m{depth}, x):\n{body}\n"
        if any(f"m{outer}" in body for outer in range(depth)):
            return name, source
        self.long_lived.append(source)
        return name, ""

    def transform(self, around, name=None):
        excluded = {"while_loop"} if REVERSE_MODE & {*around} else set()  # as in JAX
        if "odeint" in around:  # these nestings take long to compile; tests/ode has one of each
            excluded |= {"odeint", "hessian"}
        elif "hessian" in around:
            excluded.add("odeint")
        if self.is_jit_disabled and MAPS & {*around}:  # the reference cannot tell if JAX stages it
            excluded |= WHILE_LOOPS
        name = name or self.pick([name for name in NAMES if name not in excluded])
        template, inside = TRANSFORMS[name], (*around, name)
        f, definitions = self.function(inside)
        jit = f"om.filter_jit({f})"
        if name == "jit" and not definitions:
            self.long_lived.append(f"jitted_{f} = {jit}\n")
            jit = f"jitted_{f}"
        g = f
        if "{g}" in template and self.one_in(2):
            g, more = self.function(inside)
            definitions += more
        if "{stack}" in template:
            self.stacks.add(len(around))
        if name in WHILE_LOOPS and MAPS & {*around}:
            self.may_raise.add("differs between the lanes")
        choices = {
            "flag": f"reverse={self.one_in(3)}",
            "rng": repr(self.pick(["split", "split", "same"])),
            "writes": repr(self.pick(WRITES)) if name == "odeint" else None,
        }
        if name == "odeint":
            choices["solver"], choices["kind"] = self.pick(EQUATIONS)
        if choices["writes"] == repr("raise"):
            self.may_raise.add("in the vector field")
        unit, stack = self.unit(around, True), f"stacks[{len(around)}]"
        call = template.format(f=f, g=g, jit=jit, u=unit, stack=stack, **choices)
        if "raise Boom" in "".join([definitions, *self.long_lived]) and self.one_in(2):
            call = f"try:\n{textwrap.indent(call, '    ')}\nexcept Boom:\n    x = x + 0.5"
        return definitions + call

    def calls(self):
        """One transformed step, called several times, on several units, with edits in between."""
        name = "jit" if self.one_in(4) else self.pick(NAMES)
        steps = [self.transform((), name)]
        first = self.pick(range(UNITS))
        calls = [(0, first)] * (2 if name in JITS else 1)
        for _ in range(2 if name in JITS else self.pick([0, 1])):
            units = self.pick(["closed0, closed1, closed2", self.unit(())])
            steps.append(f"for unit in [{units}]:\n    {self.pick(EDITS).format(u='unit')}")
            calls += [(len(steps) - 1, first), (0, first)]
        if self.one_in(2):
            calls.append((0, self.pick(range(UNITS))))
        for number, step in enumerate(steps):
            body = textwrap.indent(f"{step}\nreturn x", "    ")
            self.long_lived.append(f"def step{number}(m0, x):\n{body}\n")
        return ", ".join(f"(step{step}, closed{unit})" for step, unit in calls)


@st.composite
def programs(draw, is_jit_disabled=False):
    writer = Writer(draw, is_jit_disabled)
    calls = writer.calls()
    body = textwrap.indent("".join(writer.long_lived) + f"return [{calls}]", "    ")
    parameters = ", ".join(f"closed{number}" for number in range(UNITS))
    source = f"def make({parameters}):\n{body}\n"
    return Program(source, frozenset(writer.may_raise), frozenset(writer.stacks))
