"""Find what a package fetches from `deep_gemm` and how it calls it, by reading all of its source.

Values are followed through imports, assignments, `getattr`, the results of the package's functions, and its wrappers
that pass `*args` on. Branches are not told apart, so this finds the uses on every kind of GPU.
"""

import ast
from collections import defaultdict
from typing import NamedTuple

ROOT = "deep_gemm"
_MODULE_PARAMETERS = (ROOT, "dg")  # What the engines call the module when they pass it to a function.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Use(NamedTuple):
    name: str  # Dotted, below `deep_gemm`.
    place: str  # "file:line"
    positional: int | None = None  # Of a call: the arguments that are spelt out.
    keywords: frozenset = frozenset()  # With those that any dictionary which it unpacks may hold.
    is_whole: bool = True  # It unpacks nothing.


class Package:
    def __init__(self, folder):
        self._folder = folder
        self.returned = defaultdict(set)  # By function name.
        self.forwarded = defaultdict(set)  # By wrapper name: each name that it calls, and the keywords that it keeps.
        self._sources = {
            path: path.read_text() for path in sorted(folder.rglob("*.py")) if "third_party" not in path.parts
        }

    def uses(self):
        trees, known = {}, None
        while known != (known := repr((self.returned, self.forwarded))):
            words = [ROOT, *self.returned]
            for path, text in self._sources.items():
                if path not in trees and any(word in text for word in words):
                    trees[path] = ast.parse(text)
            found = [use for path, tree in trees.items() for use in self._read(path, tree)]
        return sorted(set(found), key=lambda use: use[:2])

    def _read(self, path, tree):
        file = path.relative_to(self._folder).as_posix()
        shared = defaultdict(set)  # The module's names, and the attributes of its objects.
        scopes = [(scope, list(_own_nodes(scope))) for scope in (tree, *_outermost_functions(tree))]
        readers = []
        for _ in range(2):  # A function may set a global that an earlier one reads.
            readers[:] = [_Scope(self, scope, nodes, shared, readers) for scope, nodes in scopes]
        return [use for reader in readers for use in reader.uses(file)]


class _Scope:
    def __init__(self, package, scope, nodes, shared, neighbours):
        self._package, self._scope, self._nodes, self._shared = package, scope, nodes, shared
        self._neighbours = neighbours  # The file's scopes.
        self._local = defaultdict(set)
        declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
            for target, names in self._bindings(node):
                is_shared = isinstance(scope, ast.Module) or target in declared or "." in target
                if names:
                    (shared if is_shared else self._local)[target] |= names
            if isinstance(node, ast.Return) and (names := self._resolve(node.value)):
                package.returned[scope.name] |= names

    def _bindings(self, node):
        match node:
            case ast.Import():
                for alias in node.names:
                    if alias.name.partition(".")[0] == ROOT:
                        yield (alias.asname, {alias.name}) if alias.asname else (ROOT, {ROOT})
            case ast.ImportFrom(module=str(module), level=0) if module.partition(".")[0] == ROOT:
                yield from ((alias.asname or alias.name, {f"{module}.{alias.name}"}) for alias in node.names)
            case ast.ImportFrom(module=str(module)) if module.endswith(f".utils.{ROOT}"):
                for alias in node.names:
                    yield f"wrapper.{alias.asname or alias.name}", {alias.name}
            case ast.arg(arg=name) if name in _MODULE_PARAMETERS:
                yield name, {ROOT}
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr():
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if names := self._resolve(node.value):
                    yield from ((ast.unparse(target), names) for target in targets)

    def _resolve(self, node):
        """The dotted names that an expression may stand for."""
        match node:
            case ast.Name(id=name):
                return self._local.get(name) or self._shared.get(name, set())
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                return self._shared.get(f"self.{name}", set())
            case ast.Attribute(value=base, attr=name):
                return {f"{each}.{name}" for each in self._resolve(base)}
            case ast.BoolOp(values=choices):
                return set().union(*map(self._resolve, choices))
            case ast.IfExp(body=first, orelse=second):
                return self._resolve(first) | self._resolve(second)
            case ast.Call(func=ast.Name(id="getattr"), args=[base, key, *_]):
                return self._members(base, key)
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(value=str(module))]):
                return {module} if module.partition(".")[0] == ROOT else set()
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                return self._package.returned.get(name, set())
        return set()

    def _members(self, base, key):
        return {f"{each}.{name}" for each in self._resolve(base) for name in self._strings(key)}

    def _strings(self, node):
        """The values of an expression for a name: a constant, or a variable that is set to or runs over some."""
        match node:
            case ast.Constant(value=str(text)):
                return [text]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [text for item in items for text in self._strings(item)]
            case ast.IfExp(body=first, orelse=second):
                return self._strings(first) + self._strings(second)
            case ast.Name(id=name) if values := list(self._values_of(name)):
                return [text for value in values for text in self._strings(value)]
            case ast.Attribute(attr=name):  # A field of records that the file builds.
                given = [each for scope in self._neighbours for each in scope._nodes if isinstance(each, ast.keyword)]
                if fields := [each.value for each in given if each.arg == name and type(each.value) is ast.Constant]:
                    return [text for field in fields for text in self._strings(field)]
        return ["<computed>"]

    def _values_of(self, name):
        for node in self._nodes:
            match node:
                case (
                    ast.Assign(targets=[target], value=value)
                    | ast.AnnAssign(target=target, value=value)
                    | ast.AugAssign(target=target, value=value)
                    | ast.For(target=target, iter=value)
                    | ast.comprehension(target=target, iter=value)
                ) if getattr(target, "id", None) == name or getattr(target, "attr", None) == name:
                    yield value

    def _keys(self, node):
        """Of a dictionary that a call unpacks."""
        match node:
            case ast.Dict(keys=keys, values=values):
                pairs = zip(keys, values, strict=True)
                return {text for key, value in pairs for text in (self._strings(key) if key else self._keys(value))}
            case ast.Call(func=ast.Name(id="dict") | ast.Attribute(attr="update"), args=args, keywords=keywords):
                return self._keywords(keywords).union(*map(self._keys, args))
            case ast.IfExp(body=first, orelse=second):
                return self._keys(first) | self._keys(second)
            case ast.Attribute(attr=name):
                return set().union(*(s._keys(value) for s in self._neighbours for value in s._values_of(name)))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                called = [scope for scope in self._neighbours if getattr(scope._scope, "name", None) == name]
                return set().union(*(s._keys(n.value) for s in called for n in s._nodes if isinstance(n, ast.Return)))
            case ast.Name(id=name):
                keys = set().union(*map(self._keys, self._values_of(name)))
                for other in self._nodes:
                    match other:
                        case ast.Subscript(value=ast.Name(id=owner), ctx=ast.Store()) if owner == name:
                            keys |= set(self._strings(other.slice))
                        case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr="update")) if owner == name:
                            keys |= self._keys(other)
                return keys
        return set()

    def _keywords(self, keywords):
        return set().union(*({each.arg} if each.arg else self._keys(each.value) for each in keywords))

    def uses(self, file):
        for node in self._nodes:
            place = f"{file}:{getattr(node, 'lineno', 0)}"
            match node:
                case ast.Import() | ast.ImportFrom():
                    imported = [names for target, names in self._bindings(node) if not target.startswith("wrapper.")]
                    imported += [{a.name} for a in node.names if isinstance(node, ast.Import)]
                    yield from _below_root(set().union(*imported), place)
                case ast.Attribute(ctx=ast.Load()):
                    yield from _below_root(self._resolve(node), place)
                case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[base, key, *_]):
                    yield from _below_root(self._members(base, key), place)
                case ast.Call():
                    yield from self._calls(node, place)

    def _calls(self, call, place):
        starred = [ast.unparse(each.value) for each in call.args if isinstance(each, ast.Starred)]
        is_whole = not starred and all(each.arg for each in call.keywords)
        targets = {(name, frozenset()) for name in self._resolve(call.func)}
        passed_on = getattr(getattr(self._scope, "args", None), "vararg", None)
        if targets and passed_on and starred == [passed_on.arg]:
            removed = (each for each in self._nodes if isinstance(each, ast.Subscript) and type(each.ctx) is ast.Del)
            kept = frozenset(text for each in removed for text in self._strings(each.slice))
            self._package.forwarded[self._scope.name] |= {(name, kept) for name, _ in targets}
        if isinstance(call.func, ast.Name):
            for wrapper in self._shared.get(f"wrapper.{call.func.id}", ()):
                targets |= self._package.forwarded.get(wrapper, set())
        for name, kept in targets:
            keywords = frozenset(self._keywords(call.keywords) - kept)
            yield from _below_root({name}, place, len(call.args) - len(starred), keywords, is_whole)


def _below_root(names, *details):
    return [Use(name.removeprefix(f"{ROOT}."), *details) for name in names if name.startswith(f"{ROOT}.")]


def _outermost_functions(node):
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, _FUNCTIONS) else _outermost_functions(child)


def _own_nodes(scope):
    """A function owns those nested in it, and a module what is outside all functions."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(scope, _FUNCTIONS):
            yield from ast.walk(child)
        elif not isinstance(child, _FUNCTIONS):
            yield child
            yield from _own_nodes(child)
