"""What a function's bytecode does with the values that it reads, as a list of statements.

The instructions are run on a stack of *expressions*, such as "the attribute `lr` of the variable
`self`". `None` is an expression about which nothing is known. A value that is handed to anything
not modelled here is *passed on*. So is all of the stack at an unfamiliar instruction, which makes
such code cost more checks, but never hides a read.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple


class Expression(NamedTuple):
    """`form` names the method of `Walk` that takes its operands, and then its `detail`."""

    form: str
    operands: tuple[Any, ...] = ()
    detail: Any = None


_NULL = Expression("null")  # what Python pushes beside a function that is not a method
_VERSION = sys.version_info[:2]
_PLACES = "variable", "global", "attribute", "item", "call"
_IGNORED = {
    *("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN"),
    *("MAKE_CELL", "COPY_FREE_VARS", "DELETE_FAST", "DELETE_NAME"),
}
# These take some values that they do not give back, and push this many new ones.
_PUSHES = {
    **dict.fromkeys(["BUILD_SET", "BUILD_MAP", "BUILD_SLICE"], 1),
    **dict.fromkeys(["BUILD_CONST_KEY_MAP", "BUILD_STRING", "BINARY_SLICE", "YIELD_VALUE"], 1),
    **dict.fromkeys(["UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT"], 1),
    **dict.fromkeys(["LOAD_CLOSURE", "LOAD_FAST_AND_CLEAR", "LOAD_LOCALS", "LOAD_BUILD_CLASS"], 1),
    **dict.fromkeys(["SET_ADD", "SET_UPDATE", "MAP_ADD"], 0),
    **dict.fromkeys(["DICT_MERGE", "DICT_UPDATE", "STORE_NAME", "END_FOR", "POP_ITER"], 0),
}
_handlers: dict[str, Callable[["_Reader", dis.Instruction], None]] = {}


def _handles(*operations: str) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        _handlers.update((operation, handler) for operation in operations)
        return handler

    return register


def is_known(operation: str) -> bool:
    return operation in _handlers or operation in _PUSHES or operation in _IGNORED


def _constant(value: Any) -> Expression:
    return Expression("constant", (), (type(value), value))  # with its class, since 1 equals True


def _reads(value: Expression, place: Expression) -> bool:
    """Whether `value` is what is in `place`, as `counts.get(name, 0)` is for `counts[name]`."""
    if value.form == "call" and place.form == "item":
        container, key = place.operands
        return value.operands[:2] == (Expression("attribute", (container,), "get"), key)
    return value == place


class _Reader:
    def __init__(self, code: CodeType):
        self.statements: dict[Expression, None] = {}
        self._stack: list[Any] = []
        self._keywords: tuple[str, ...] = ()
        self._constants = code.co_consts
        self._cells = {*code.co_cellvars, *code.co_freevars}
        self._arriving: dict[int, list[list[Any]]] = {}  # the stacks that jump to each offset
        self._passed: dict[int, list[Any]] = {}  # the stack at each target that was read already
        self._is_reachable = True  # from the instruction before
        for step in dis.get_instructions(code):
            if step.is_jump_target or not self._is_reachable:
                self._merge(step.offset)
            if handler := _handlers.get(step.opname):
                handler(self, step)
            elif step.opname in _PUSHES:
                self._consume(step, _PUSHES[step.opname])
            elif step.opname not in _IGNORED:
                self._unfamiliar(step)

    def _pop(self, count: int = 1) -> list[Any]:
        taken = [self._stack.pop() if self._stack else None for _ in range(count)]
        return taken[::-1]

    def _push(self, form: str, operands: Any = (), detail: Any = None) -> None:
        self._stack.append(Expression(form, tuple(operands), detail))

    def _state(self, form: str, *operands: Any) -> None:
        self.statements[Expression(form, operands)] = None

    def _pass_on(self, values: list[Any]) -> None:
        for value in values:
            if value is not None and value.form not in ("null", "constant"):
                self._state("pass_on", value)

    def _flush(self) -> None:
        self._pass_on(self._pop(len(self._stack)))

    def _jump(self, offset: int, stack: list[Any]) -> None:
        if (known := self._passed.get(offset)) is None:
            self._arriving.setdefault(offset, []).append([*stack])
        else:  # back to a loop's start, which was read with a stack of its own
            pairs = itertools.zip_longest(reversed(stack), reversed(known))
            self._pass_on([value for value, expected in pairs if value != expected])

    def _merge(self, offset: int) -> None:
        """Where paths meet, each value may be that of any of them."""
        stacks = self._arriving.pop(offset, []) + [self._stack] * self._is_reachable
        self._stack, self._is_reachable = [], True
        for values in itertools.zip_longest(*map(reversed, stacks)):
            if len(distinct := tuple(dict.fromkeys(values))) == 1 or _NULL in distinct:
                self._pass_on([*distinct] if len(distinct) > 1 else [])
                self._stack.insert(0, values[0] if len(distinct) == 1 else None)
            else:
                self._stack.insert(0, Expression("either", distinct))
        self._passed[offset] = [*self._stack]

    def _consume(self, step: dis.Instruction, pushed: int) -> None:
        self._pass_on(self._pop(pushed - dis.stack_effect(step.opcode, step.arg)))
        self._stack += [None] * pushed

    def _unfamiliar(self, step: dis.Instruction) -> None:
        """If a later Python reads a name in a new way, take it for every kind of name."""
        self._flush()
        if step.opcode in (*dis.hasjrel, *dis.hasjabs):
            self._jump(step.argval, [])
        if step.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree):
            for name in step.argval if type(step.argval) is tuple else [step.argval]:
                self._push("variable", (), name)
                self._push("global", (), name)
                self._push("attribute", [None], name)
            self._flush()

    def _assign(self, place: Expression, value: Any) -> None:
        if value is not None and value.form == "sum" and _reads(value.operands[0], place):
            self._state("count", place)
            self._pass_on([value.operands[1]])
        else:
            self._state("assign", place, value)

    @_handles("LOAD_CONST", "LOAD_SMALL_INT")
    def _load_constant(self, step: dis.Instruction) -> None:
        self._stack.append(_constant(step.argval))

    @_handles("PUSH_NULL")
    def _push_null(self, _: dis.Instruction) -> None:
        self._stack.append(_NULL)

    def _load_local(self, name: str) -> None:
        is_cell_itself = name in self._cells  # as it is loaded to make a closure
        self._stack.append(None if is_cell_itself else Expression("variable", (), name))

    @_handles("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")
    def _load_fast(self, step: dis.Instruction) -> None:
        self._load_local(step.argval)

    @_handles("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW")
    def _load_two(self, step: dis.Instruction) -> None:
        for name in step.argval:
            self._load_local(name)

    @_handles("STORE_FAST", "STORE_DEREF", "STORE_FAST_STORE_FAST")
    def _store_variables(self, step: dis.Instruction) -> None:
        for name in step.argval if type(step.argval) is tuple else [step.argval]:
            self._assign(Expression("variable", (), name), *self._pop())

    @_handles("STORE_FAST_LOAD_FAST")
    def _store_and_load(self, step: dis.Instruction) -> None:
        self._assign(Expression("variable", (), step.argval[0]), *self._pop())
        self._load_local(step.argval[1])

    @_handles("LOAD_DEREF")
    def _load_cell(self, step: dis.Instruction) -> None:
        self._push("variable", (), step.argval)

    @_handles("LOAD_GLOBAL")
    def _load_global(self, step: dis.Instruction) -> None:
        null, value = [_NULL] * ((step.arg or 0) & 1), [Expression("global", (), step.argval)]
        self._stack += null + value if _VERSION < (3, 13) else value + null

    @_handles(
        "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"
    )
    def _load_in_class_body(self, step: dis.Instruction) -> None:
        """The name may be the class's own, or else one from around it."""
        self._pop(int("FROM_DICT" in step.opname))
        self._pass_on(
            [Expression("variable" if "DEREF" in step.opname else "global", (), step.argval)]
        )
        self._stack.append(None)

    @_handles("STORE_GLOBAL")
    def _store_global(self, step: dis.Instruction) -> None:
        self._assign(Expression("global", (), step.argval), *self._pop())

    @_handles("DELETE_GLOBAL", "DELETE_DEREF")
    def _delete_name(self, step: dis.Instruction) -> None:
        form = "global" if "GLOBAL" in step.opname else "variable"
        self._assign(Expression(form, (), step.argval), None)

    @_handles("LOAD_ATTR", "LOAD_METHOD")
    def _load_attribute(self, step: dis.Instruction) -> None:
        self._push("attribute", self._pop(), step.argval)
        self._stack += [_NULL] * dis.stack_effect(step.opcode, step.arg)

    @_handles("LOAD_SUPER_ATTR")
    def _load_from_base(self, step: dis.Instruction) -> None:
        self._push("attribute", [Expression("call", tuple(self._pop(3)), ())], step.argval)
        self._stack += [_NULL] * ((step.arg or 0) & 1)

    @_handles("STORE_ATTR", "DELETE_ATTR")
    def _store_attribute(self, step: dis.Instruction) -> None:
        place = Expression("attribute", tuple(self._pop()), step.argval)
        self._assign(place, self._pop()[0] if "STORE" in step.opname else None)

    @_handles("BINARY_SUBSCR")
    def _load_item(self, _: dis.Instruction) -> None:
        self._push("item", self._pop(2))

    @_handles("STORE_SUBSCR", "DELETE_SUBSCR")
    def _store_item(self, step: dis.Instruction) -> None:
        place = Expression("item", tuple(self._pop(2)))
        self._assign(place, self._pop()[0] if "STORE" in step.opname else None)

    @_handles("STORE_SLICE")
    def _store_slice(self, _: dis.Instruction) -> None:
        value, container, *bounds = self._pop(4)
        self._pass_on(bounds)
        self._assign(Expression("item", (container, None)), value)

    @_handles("BINARY_OP")
    def _binary(self, step: dis.Instruction) -> None:
        left, right = self._pop(2)
        if step.argrepr == "[]":
            self._push("item", (left, right))
        elif step.argrepr in ("+", "+=") and left is not None and left.form in _PLACES:
            self._push("sum", (left, right))
        else:
            self._pass_on([left, right])
            self._stack.append(None)

    @_handles("IS_OP")
    def _is(self, _: dis.Instruction) -> None:
        pair = self._pop(2)
        is_with_constant = any(x is not None and x.form == "constant" for x in pair)
        self._state("use" if is_with_constant else "identify", *pair)
        self._stack.append(None)

    @_handles("CONTAINS_OP")
    def _in(self, _: dis.Instruction) -> None:
        self._state("contains", *self._pop(2)[::-1])
        self._stack.append(None)

    @_handles("TO_BOOL", "UNARY_NOT")
    def _test(self, _: dis.Instruction) -> None:
        self._state("test", *self._pop())
        self._stack.append(None)

    @_handles(
        *(
            f"POP_JUMP{direction}_IF_{condition}"
            for direction in ("", "_FORWARD", "_BACKWARD")
            for condition in ("TRUE", "FALSE", "NONE", "NOT_NONE")
        )
    )
    def _branch(self, step: dis.Instruction) -> None:
        self._state("use" if "NONE" in step.opname else "test", *self._pop())
        self._jump(step.argval, self._stack)

    @_handles("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
    def _branch_or_pop(self, step: dis.Instruction) -> None:
        self._state("test", *(top := self._pop()))
        self._jump(step.argval, self._stack + top)

    @_handles("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
    def _go_to(self, step: dis.Instruction) -> None:
        self._jump(step.argval, self._stack)
        self._is_reachable = False

    @_handles("RAISE_VARARGS", "RERAISE")
    def _raise(self, step: dis.Instruction) -> None:
        self._consume(step, 0)
        self._is_reachable = False

    @_handles("GET_ITER")
    def _start_loop(self, step: dis.Instruction) -> None:
        """What is looped over stands for its iterator."""
        if dis.stack_effect(step.opcode, step.arg):
            self._unfamiliar(step)

    @_handles("FOR_ITER")
    def _loop(self, step: dis.Instruction) -> None:
        iterated = self._pop()
        left = 1 + dis.stack_effect(step.opcode, step.arg, jump=True)
        self._jump(step.argval, self._stack + [None] * left)
        self._stack += iterated
        self._push("element", iterated)
        self._state("use", self._stack[-1])

    @_handles("UNPACK_SEQUENCE")
    def _unpack(self, step: dis.Instruction) -> None:
        self._consume(step, step.arg or 0)

    @_handles("COMPARE_OP")
    def _compare(self, _: dis.Instruction) -> None:
        self._state("compare", *self._pop(2))
        self._stack.append(None)

    @_handles("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
    def _format(self, step: dis.Instruction) -> None:
        self._state("show", *self._pop(1 - dis.stack_effect(step.opcode, step.arg)))
        self._stack.append(None)

    @_handles("POP_TOP")
    def _discard(self, _: dis.Instruction) -> None:
        self._state("use", *[x for x in self._pop() if x is not _NULL])

    @_handles("COPY")
    def _copy(self, step: dis.Instruction) -> None:
        top = self._pop(step.arg or 0)
        self._stack += [*top, top[0]]

    @_handles("SWAP")
    def _swap(self, step: dis.Instruction) -> None:
        deepest, *between, top = self._pop(step.arg or 0)
        self._stack += [top, *between, deepest]

    @_handles("KW_NAMES")
    def _note_keywords(self, step: dis.Instruction) -> None:
        self._keywords = self._constants[step.arg or 0]

    @_handles("CALL", "CALL_KW")
    def _call(self, step: dis.Instruction) -> None:
        keywords, self._keywords = self._keywords, ()
        if step.opname == "CALL_KW":
            _, keywords = self._pop()[0].detail
        self._push("call", [x for x in self._pop((step.arg or 0) + 2) if x is not _NULL], keywords)

    @_handles("BUILD_TUPLE", "BUILD_LIST")
    def _build_sequence(self, step: dis.Instruction) -> None:
        self._push("sequence", self._pop(step.arg or 0))

    @_handles("LIST_APPEND", "LIST_EXTEND")
    def _extend_sequence(self, step: dis.Instruction) -> None:
        """Only the form `(first, second, *rest)` is kept, by which a decorator hands `self` on."""
        (added,), top = self._pop(), self._stack[-1] if self._stack else None
        is_simple = top is not None and top.form == "sequence" and step.arg == 1
        if is_simple and step.opname == "LIST_EXTEND":
            self._push("starred", [*self._pop()[0].operands, added])
        else:
            sequence, *above = self._pop(step.arg or 0)
            self._pass_on([added, sequence])
            self._stack += [None, *above]

    @_handles("CALL_INTRINSIC_1", "LIST_TO_TUPLE")
    def _convert(self, step: dis.Instruction) -> None:
        if "LIST_TO_TUPLE" not in step.opname + step.argrepr:
            self._consume(step, 1)

    @_handles("CALL_FUNCTION_EX")
    def _call_with_star(self, step: dis.Instruction) -> None:
        first, second, given, *keywords = self._pop(1 - dis.stack_effect(step.opcode, step.arg))
        self._pass_on(keywords)
        if given is not None and given.form == "sequence":
            given = Expression("starred", (*given.operands, None))
        elif given is None or given.form != "starred":
            given = Expression("starred", (given,))
        callee, other = (second, first) if _VERSION < (3, 13) else (first, second)
        self._pass_on([other])
        self._push("call_with_star", [callee, *given.operands])

    @_handles("MAKE_FUNCTION")
    def _make_function(self, step: dis.Instruction) -> None:
        *parts, code = self._pop(1 - dis.stack_effect(step.opcode, step.arg))
        self._pass_on(parts)
        self._push("function", (), code.detail[1])

    @_handles("SET_FUNCTION_ATTRIBUTE")
    def _complete_function(self, _: dis.Instruction) -> None:
        part, function = self._pop(2)
        self._pass_on([part])
        self._stack.append(function)

    @_handles("RETURN_VALUE", "RETURN_CONST")
    def _return(self, step: dis.Instruction) -> None:
        self._state("give", _constant(step.argval) if "CONST" in step.opname else self._pop()[0])
        self._is_reachable = False

    @_handles("IMPORT_NAME")
    def _import(self, step: dis.Instruction) -> None:
        level, names = [x.detail[1] if x else None for x in self._pop(2)]
        self._push("imported", (), (step.argval, level or 0, bool(names)))

    @_handles("IMPORT_FROM")
    def _import_from(self, step: dis.Instruction) -> None:
        self._stack += (module := self._pop())
        self._push("attribute", module, step.argval)

    @_handles("MATCH_CLASS")
    def _match(self, step: dis.Instruction) -> None:
        subject, cls, names = self._pop(3)
        self._state("use", subject, cls)
        self._pass_on([Expression("attribute", (subject,), name) for name in names.detail[1]])
        if step.arg:  # positional patterns, whose attributes the class names
            self._state("reflect", subject)
        self._flush()


@functools.lru_cache(maxsize=4096)
def statements_in(code: CodeType) -> tuple[Expression, ...]:
    return tuple(_Reader(code).statements)


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType, *operations: str) -> tuple[str, ...]:
    """The names that these instructions take, in a function and in those written inside it."""
    found = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    for constant in code.co_consts:
        found += names_used(constant, *operations) if isinstance(constant, CodeType) else ()
    return tuple(dict.fromkeys(found))
