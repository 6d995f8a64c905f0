"""Which of a file's statements a name needs: its backward slice. Nothing is run here."""

import ast
import copy
import dis
import inspect
from collections.abc import Iterator, Set
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from headwise.cli.check.sources import Statement
from headwise.tutorial.grader.names import CONFIG_CLASS, CONFIG_PARAMETER

DEFINITIONS = ast.FunctionDef, ast.ClassDef
IMPORTS = ast.Import, ast.ImportFrom
_ASSIGNMENTS = ast.Assign, ast.AnnAssign, ast.AugAssign
_LOOPS = ast.For, ast.While
_MAIN_GUARDS = "__name__ == '__main__'", "'__main__' == __name__"
# The methods that fill in a list, a dict or an argument parser. No other call runs for its effect.
_FILLING_METHODS = "append", "extend", "insert", "update", "add_argument", "set_defaults"
_IMPORT_PATH = "sys.path"  # counts as a name, which every import reads


class Names(NamedTuple):
    bound: Set[str]
    changed: Set[str]  # as by `config.n_heads = 4`
    read: Set[str]
    read_when_called: Set[str]  # by the functions that it defines


@cache
def names_in(node: ast.stmt | ast.expr) -> Names:
    """From its bytecode, in which the compiler has told the globals from the locals."""
    tree = ast.Expression(node) if isinstance(node, ast.expr) else ast.Module([node], [])
    mode = "eval" if isinstance(node, ast.expr) else "exec"
    code = compile(tree, "", mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    bound = _operands(code, "STORE_NAME")
    read: set[str] = set()
    read_when_called: set[str] = set()
    scopes = [code]
    for scope in scopes:
        is_function = scope.co_flags & inspect.CO_OPTIMIZED
        reads = read_when_called if is_function else read
        reads |= _operands(scope, "LOAD_NAME", "LOAD_GLOBAL")
        scopes += [x for x in scope.co_consts if isinstance(x, CodeType)]
    if isinstance(node, ast.Import):  # `import a.b` adds to an earlier `import a.c`
        read |= bound
    if isinstance(node, IMPORTS):
        read.add(_IMPORT_PATH)
    return Names(bound, set(_changed_by(node)), read, read_when_called)


def _operands(code: CodeType, *operations: str) -> set[str]:
    return {x.argval for x in dis.get_instructions(code) if x.opname in operations}


def _changed_by(node: ast.AST) -> Iterator[str]:
    objects: list[ast.expr] = []
    if isinstance(node, DEFINITIONS):  # as by @add_to_class(Attention)
        objects = [x for d in node.decorator_list if isinstance(d, ast.Call) for x in d.args]
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        function = node.value.func
        if isinstance(function, ast.Attribute) and function.attr in _FILLING_METHODS:
            objects = [function.value]
        elif ast.unparse(function) == "setattr":
            objects = node.value.args[:1]
    elif isinstance(node, _ASSIGNMENTS):
        parts = (x for x in ast.walk(node) if isinstance(x, ast.Attribute | ast.Subscript))
        objects = [x for x in parts if isinstance(x.ctx, ast.Store)]
    else:
        for child in ast.iter_child_nodes(node):
            yield from _changed_by(child)
    for x in objects:
        if ast.unparse(x).startswith(_IMPORT_PATH):
            yield _IMPORT_PATH
            continue
        while isinstance(x, ast.Attribute | ast.Subscript):
            x = x.value
        if isinstance(x, ast.Name):
            yield x.id


def with_main_block_inlined(statements: list[Statement]) -> list[Statement]:
    """The block under `if __name__ == "__main__"` supplies only names that the rest does not."""

    def is_guard(node: ast.stmt) -> bool:
        return isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS

    taken = {name for s in statements if not is_guard(s.node) for name in names_in(s.node).bound}
    inlined = []
    for statement in statements:
        node: Any = statement.node
        nodes = [node]
        if is_guard(node):
            nodes = [x for x in node.body if not names_in(x).bound & taken] + node.orelse
        inlined += [statement._replace(node=x) for x in nodes]
    return inlined


class Slice:
    """`statements` has what `name` needs, in order, with the rest cut out of their blocks."""

    def __init__(self, statements: list[Statement], name: str) -> None:
        nodes = [statement.node for statement in statements]
        self._defined = {node.name for node in nodes if isinstance(node, DEFINITIONS)}
        bound = (name for node in nodes for name in names_in(node).bound)
        self._config_classes = set(filter(CONFIG_CLASS.fullmatch, bound))
        # A function may read a name that is bound below it, so go on until no new one turns up.
        self._read_when_called: set[str] = set()
        while True:
            known = len(self._read_when_called)
            wanted = {name, *self._read_when_called}
            self.statements: list[Statement] = []
            self.skipped_loops: list[Statement] = []
            for statement in reversed(statements):
                self._file = statement.file
                kept = self._needed_of(statement.node, wanted)
                self.statements += [statement._replace(node=x) for x in reversed(kept)]
            if len(self._read_when_called) == known:
                break
        self.statements.reverse()

    def _needed_of(self, node: ast.stmt, wanted: set[str]) -> list[ast.stmt]:
        """What to run of one statement. `wanted` goes from the names after it to those before."""
        if isinstance(node, ast.If | ast.With | ast.Try):
            return self._needed_of_compound(node, wanted)
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            wanted.add(_IMPORT_PATH)
            return [_optional_import(node, name) for name in sorted(wanted - {_IMPORT_PATH})]
        names = names_in(node)
        if isinstance(node, IMPORTS) and len(node.names) > 1 and names.bound & wanted:
            return self._needed_of_block([_with(node, names=[x]) for x in node.names], wanted)
        bound = names.bound
        if not isinstance(node, (*DEFINITIONS, *IMPORTS)) and len(bound) > 1:
            bound = bound - self._defined  # as in `out, attention = attention(q, k, v)`
        if not (bound | names.changed) & wanted:
            return []
        if isinstance(node, _LOOPS):
            self.skipped_loops.append(Statement(self._file, node))
        if not isinstance(node, (*DEFINITIONS, *IMPORTS, *_ASSIGNMENTS, ast.Expr)):
            return []
        # A definition outlasts an assignment that fails, or that gives its name to a result.
        wanted -= bound - self._defined if isinstance(node, _ASSIGNMENTS) else bound
        self._want_what_it_reads(node, wanted)
        return [node]

    def _needed_of_block(self, block: list[ast.stmt], wanted: set[str]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for node in reversed(block):
            kept[:0] = self._needed_of(node, wanted)
        return kept

    def _needed_of_compound(
        self, node: ast.If | ast.With | ast.Try, wanted: set[str]
    ) -> list[ast.stmt]:
        found = []

        def cut(block: list[ast.stmt]) -> list[ast.stmt]:
            inside = set(wanted)  # it may not run, so what it binds stays wanted
            kept = self._needed_of_block(block, inside)
            wanted.update(inside)
            found.extend(kept)
            return kept or [ast.copy_location(ast.Pass(), node)]

        if isinstance(node, ast.Try):
            if names_in(node).bound & wanted:  # whether its imports work decides which block runs
                imports = [x for x in node.body if isinstance(x, IMPORTS)]
                wanted.update(name for x in imports for name in names_in(x).bound)
            finalbody, orelse = cut(node.finalbody), cut(node.orelse)
            handlers = [_with(handler, body=cut(handler.body)) for handler in node.handlers]
            orelse = orelse if handlers else []
            blocks = {"finalbody": finalbody, "orelse": orelse, "handlers": handlers}
            header = [handler.type for handler in node.handlers if handler.type]
        elif isinstance(node, ast.If):
            blocks, header = {"orelse": cut(node.orelse)}, [node.test]
        else:
            blocks, header = {}, [item.context_expr for item in node.items]
        pruned = _with(node, **blocks, body=cut(node.body))
        if not found:
            return []
        for expression in header:
            self._want_what_it_reads(expression, wanted)
        return [pruned]

    def _want_what_it_reads(self, node: ast.stmt | ast.expr, wanted: set[str]) -> None:
        names = names_in(node)
        wanted |= names.read | (names.read_when_called - self._read_when_called)
        self._read_when_called |= names.read_when_called
        if isinstance(node, ast.ClassDef):  # to build it, check looks for the class of its config
            parameters = (x.arg for x in ast.walk(node) if isinstance(x, ast.arg))
            if any(map(CONFIG_PARAMETER.fullmatch, parameters)):
                self._read_when_called |= self._config_classes
        elif not isinstance(node, ast.FunctionDef) and _runs_a_function(node):
            wanted |= self._read_when_called


def _runs_a_function(node: ast.AST) -> bool:
    return any(isinstance(x, ast.Call | ast.comprehension) for x in ast.walk(node))


def _with(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _optional_import(star: ast.ImportFrom, name: str) -> ast.stmt:
    """One name of a `from module import *`, if the module has it."""
    attempt: Any = ast.parse("try: pass\nexcept ImportError: pass").body[0]
    attempt.body = [_with(star, names=[ast.alias(name)])]
    for x in ast.walk(attempt):
        ast.copy_location(x, star)
    return attempt
