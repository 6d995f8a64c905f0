"""From a function in Numba's typed SSA form to an LLVM function.

Numba's own lowering keeps variables on the stack, counts references and checks a status after each
call, all of which LLVM must then remove. Here a variable is an LLVM value, and results are returned
by value. Operators and casts are still Numba's.
"""

import operator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import ir as numba_ir
from numba.core.errors import UnsupportedError

from .contexts import Intrinsic, is_member


class Typed(NamedTuple):
    """A function after type inference."""

    blocks: dict[int, Any]
    signature: Any
    variables: dict[str, Any]  # their types
    calls: dict[Any, Any]  # the signature of each call, operator and store


def function_type(context: Any, signature: Any) -> Any:
    result, *args = map(context.get_value_type, (signature.return_type, *signature.args))
    return ir.FunctionType(result, args)


class _Phi:
    """A phi node, or one for each member of a tuple: LLVM unrolls less around a whole tuple's."""

    def __init__(self, builder: Any, kind: Any) -> None:
        self.type, is_tuple = kind, isinstance(kind, ir.ArrayType | ir.LiteralStructType)
        self.members = [_Phi(builder, member) for member in kind.elements] if is_tuple else []
        self.node = kind(ir.Undefined) if is_tuple else builder.phi(kind)

    def value(self, builder: Any) -> Any:
        whole = self.node
        for index, member in enumerate(self.members):
            whole = builder.insert_value(whole, member.value(builder), index)
        return whole

    def add_incoming(self, builder: Any, value: Any) -> None:
        if isinstance(self.node, ir.PhiInstr):
            self.node.add_incoming(value, builder.block)
        for index, member in enumerate(self.members):
            member.add_incoming(builder, builder.extract_value(value, index))


class Lowering:
    def __init__(self, context: Any, typed: Typed, function: Any) -> None:
        self.context, self.typed, self.function = context, typed, function
        self.builder = ir.IRBuilder(function.append_basic_block("entry"))
        self.blocks = {label: function.append_basic_block() for label in sorted(typed.blocks)}
        self.values: dict[str, Any] = {}
        self.phis: dict[int, list[tuple[Any, _Phi]]] = {}

    def run(self) -> None:
        first = min(self.blocks)
        self.builder.branch(self.blocks[first])
        for label, block in self.typed.blocks.items():
            self.builder.position_at_end(self.blocks[label])
            self.phis[label] = [
                (phi, _Phi(self.builder, self.context.get_value_type(self.type_of(phi.target))))
                for phi in filter(_is_phi, block.body)
            ]
            for phi, node in self.phis[label]:
                self.values[phi.target.name] = node.value(self.builder)
        # A block comes after one of its predecessors, and so after all that dominate it.
        pending, unseen = [first], set(self.blocks) - {first}
        while pending:
            label = pending.pop()
            self.builder.position_at_end(self.blocks[label])
            *body, terminator = self.typed.blocks[label].body
            for statement in body:
                self.statement(statement)
            self.leave(label, terminator)
            pending += sorted(unseen.intersection(terminator.get_targets()))
            unseen.difference_update(pending)
        for label in unseen:
            self.function.blocks.remove(self.blocks[label])

    def type_of(self, variable: Any) -> Any:
        return self.typed.variables[variable.name]

    def read(self, variable: Any, kind: Any) -> Any:
        value = self.values[variable.name]
        return self.context.cast(self.builder, value, self.type_of(variable), kind)

    def leave(self, label: int, terminator: Any) -> None:
        targets = terminator.get_targets()
        for phi, node in (pair for target in targets for pair in self.phis[target]):
            source = phi.value.incoming_values[phi.value.incoming_blocks.index(label)]
            unset = source is numba_ir.UNDEFINED
            value = node.type(None) if unset else self.read(source, self.type_of(phi.target))
            node.add_incoming(self.builder, value)
        match terminator:
            case numba_ir.Jump():
                self.builder.branch(self.blocks[terminator.target])
            case numba_ir.Branch():
                condition = self.read(terminator.cond, types.boolean)
                self.builder.cbranch(condition, *(self.blocks[target] for target in targets))
            case numba_ir.Return():
                self.builder.ret(self.read(terminator.value, self.typed.signature.return_type))
            case _:
                raise _unsupported(terminator)

    def statement(self, node: Any) -> None:
        match node:
            case numba_ir.Assign():
                if not _is_phi(node):
                    self.values[node.target.name] = self.value(
                        node.value, self.type_of(node.target)
                    )
            case numba_ir.SetItem():
                self.call(operator.setitem, node, node.target, node.index, node.value)
            case numba_ir.SetAttr():
                signature = self.typed.calls[node]
                values = map(self.read, (node.target, node.value), signature.args)
                self.context.get_setattr(node.attr, signature)(self.builder, tuple(values))
            case _:
                raise _unsupported(node)

    def value(self, node: Any, kind: Any) -> Any:
        context, builder = self.context, self.builder
        match node:
            case numba_ir.Var():
                return self.read(node, kind)
            case numba_ir.Arg():
                value, given = self.function.args[node.index], self.typed.signature.args[node.index]
            case numba_ir.Const() | numba_ir.Global() | numba_ir.FreeVar():
                if isinstance(kind, types.Dummy):
                    return context.get_dummy_value()
                return context.get_constant_generic(builder, kind, node.value)
            case numba_ir.Expr(op="build_tuple"):
                return context.make_tuple(builder, kind, list(map(self.read, node.items, kind)))
            case numba_ir.Expr(op="cast" | "exhaust_iter"):
                return self.read(node.value, kind)
            case numba_ir.Expr(op="undef"):
                return context.get_constant_null(kind)
            case _:
                value, given = self.expression(node)
        return context.cast(builder, value, given, kind)

    def expression(self, node: Any) -> tuple[Any, Any]:
        """Its value and its type."""
        match node.op:
            case "binop":
                return self.call(node.fn, node, node.lhs, node.rhs)
            case "inplace_binop":
                return self.call(node.immutable_fn, node, node.lhs, node.rhs)
            case "unary":
                return self.call(node.fn, node, node.value)
            case "call" if not node.kws and not node.vararg:
                return self.call(self.type_of(node.func), node, *node.args)
            case "getiter" | "iternext":
                return self.call(node.op, node, node.value)
            case "getitem":
                index = self.type_of(node.index)
                if is_member(self.type_of(node.value), index):
                    return self.member(node.value, index.literal_value)
                return self.call(operator.getitem, node, node.value, node.index)
            case "static_getitem" if isinstance(self.type_of(node.value), types.BaseTuple):
                return self.member(node.value, node.index)
            case "pair_first" | "pair_second":
                pair, second = self.type_of(node.value), node.op == "pair_second"
                value = self.builder.extract_value(self.values[node.value.name], int(second))
                return value, pair.second_type if second else pair.first_type
            case "getattr":
                return self.attribute(node.value, node.attr)
        raise _unsupported(node)

    def member(self, variable: Any, index: int) -> tuple[Any, Any]:
        kind = self.type_of(variable)
        index = range(len(kind))[index]
        return self.builder.extract_value(self.values[variable.name], index), kind[index]

    def attribute(self, variable: Any, name: str) -> tuple[Any, Any]:
        context, owner = self.context, self.type_of(variable)
        kind = context.typing_context.resolve_getattr(owner, name)
        if isinstance(kind, types.Dummy):
            return context.get_dummy_value(), kind
        emit = context.get_getattr(owner, name)
        return emit(context, self.builder, owner, self.values[variable.name], name), kind

    def call(self, function: Any, node: Any, *variables: Any) -> tuple[Any, Any]:
        context, typing, signature = (
            self.context,
            self.context.typing_context,
            self.typed.calls[node],
        )
        values = tuple(map(self.read, variables, signature.args))
        if isinstance(function, Intrinsic):
            value = function.emitters[signature.args](context, self.builder, *values)
            return value, signature.return_type
        if not isinstance(function, str | types.Type):  # an operator
            function = typing.resolve_value_type(function)
            signature = typing.resolve_function_type(function, signature.args, {})
        value = context.get_function(function, signature)(self.builder, values)
        return value, signature.return_type


def _is_phi(statement: Any) -> bool:
    value = getattr(statement, "value", None)
    return isinstance(value, numba_ir.Expr) and value.op == "phi"


def _unsupported(node: Any) -> Exception:
    return UnsupportedError(f"a kernel cannot contain `{node}`", loc=node.loc)
