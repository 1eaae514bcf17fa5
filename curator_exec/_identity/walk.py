"""Follows a value to all that it holds: its state, the user's code in it, and what that code uses."""

from __future__ import annotations

import ast
import collections
import contextlib
import copyreg
import functools
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, MappingView
from pathlib import PurePath
from typing import Any

from curator_exec._authoring.stage import Stage
from curator_exec._identity import untracked
from curator_exec._identity.bytecode import Bytecode
from curator_exec._identity.modules import absolute_names, imported_sources
from curator_exec._identity.state import has_generated_init, is_written_by_hand, state_of
from curator_exec._model.rules import FIELDS
from curator_exec._util.identity import BY_TEXT, describe, digest
from curator_exec._util.installation import OUR_PACKAGES, installed_folders

_CONSTRUCTORS = ("__init__", "__call__", "__post_init__", "__attrs_post_init__")
_WRAPPERS = (staticmethod, classmethod, type(functools.cache(int)))
# Objects of these classes hold nothing that could decide a result.
_STATELESS = frozenset(
    {
        *("_thread.lock", "_thread.RLock", "_contextvars.ContextVar"),
        *("logging.Logger", "logging.LoggerAdapter", "loguru._logger.Logger"),
        *("ssl.SSLContext", "os._Environ"),
    }
)
_DETAIL = re.compile("\0[^\1]*\1")
_LONG_TEXT = 1000


def without_details(text: str) -> str:
    """`text` as release 0.2.0 wrote it for the same value, which lets its checkpoints be compared."""
    return _DETAIL.sub("", text)


def _detail(value: object) -> str:
    return f"\0{digest(str(value))}\1"


class Walk:
    """Turns values into text that is equal only for equal values, in any process.

    A function or a class is given by its name, and what it consists of goes to `code`. The code of curator-exec does
    not count, and nor does that of an installed library, unless the user passed a function or class of that library.

    Attributes:
        code: Texts for each function, class attribute and captured value, by a name that a user knows.
        strings: The strings and paths that were met, as any of them may name a file.
        folders: The folders of the modules whose code uses `__file__`.
        unseen: For each name whose value cannot be seen into, what kind of value that is.
        claims_outputs: Whether the code calls `claim_output`, as a writer does.
    """

    def __init__(self) -> None:
        self.code: dict[str, list[str]] = collections.defaultdict(list)
        self.strings: set[str | PurePath] = set()
        self.folders: set[str] = set()
        self.unseen: dict[str, str] = {}
        self.claims_outputs = False
        self._texts: dict[int, tuple[object, str]] = {}
        self._namesakes: collections.Counter[str] = collections.Counter()
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        self._passed_packages: set[str] = set()
        self._name, self._names_files, self._in_library, self._depth = "", True, False, 0

    def argument(self, name: str, value: object, *, names_files: bool = True) -> str:
        """The text of a value that the user passed. Its code is in `code` on return."""
        self._admit(value)
        text = self._named(name, value, names_files)
        while self._pending:  # A queue, because a chain of calls can be deeper than Python's stack.
            self._pending.popleft()()
        self._in_library = False
        return text

    def _admit(self, value: Any) -> None:
        """The package of a function or class that the user passed counts as theirs, even if it is installed."""
        if isinstance(value, functools.partial):
            self._admit(value.func)
        elif isinstance(value, list | tuple):
            for item in filter(callable, value):
                self._admit(item)
        elif callable(value):
            self._passed_packages.add(str(getattr(value, "__module__", "")).partition(".")[0])

    def _named(self, name: str, value: object, names_files: bool = True) -> str:
        self._name, self._names_files = name.replace(".<locals>", ""), names_files
        try:
            return self._text(value)
        except RecursionError:
            return self._cannot_see("a value that is nested too deeply")

    def _note(self, name: str, text: str) -> None:
        self.code[name.replace(".<locals>", "")].append(text)

    def _cannot_see(self, kind: str) -> str:
        if not self._in_library:  # What a library keeps for itself belongs to the library, like its code.
            self.unseen.setdefault(self._name, kind)
        return "?"

    def _text(self, value: Any) -> str:
        if value is None or type(value) in (int, float, bool):
            return ascii(value)
        if type(value) is str or isinstance(value, PurePath):
            if self._names_files and not self._in_library:
                self.strings.add(value)
            return ascii(os.fspath(value))
        if untracked.objects.get(id(value)) is value:
            return _detail("untracked")
        if known := self._texts.get(id(value)):
            return known[1]
        self._depth += 1
        self._texts[id(value)] = value, f"the enclosing value at depth {self._depth}"
        text = self._first_text(value)
        self._depth -= 1
        self._texts[id(value)] = value, text if len(text) < _LONG_TEXT else digest(text)
        return text

    def _first_text(self, value: Any) -> str:
        each, kind = self._text, type(value)
        match value:
            case type():
                return self._definition(value, self._class)
            case types.FunctionType():
                return self._definition(value, self._function)
            case types.ModuleType():
                return self._module(value)
            case types.MethodType() if self._is_library_function(value):  # Such as `random.choice`.
                return each(value.__func__)
            case types.BuiltinMethodType() if self._is_library_function(value):
                return value.__qualname__ + _detail(value.__module__)
            case types.MethodType():
                return self._items([value.__self__, value.__func__])
            case property():
                return each(value.fget) + _detail(each(value.fset))
            case functools.cached_property():
                return each(value.func)
            case weakref.ref():
                return each(value())
            case types.GetSetDescriptorType():
                return value.__qualname__
            case types.CodeType():
                return Bytecode(value).text
        if kind in (dict, types.MappingProxyType):
            return self._entries(value)
        if kind in (set, frozenset):
            return "{" + ", ".join(sorted(map(each, value))) + "}"
        if kind in (list, tuple) or isinstance(value, MappingView):
            return self._items(value) + _detail(kind.__name__)
        if kind in _WRAPPERS:
            return each(value.__wrapped__)
        if kind in (bytes, bytearray, re.Pattern, *BY_TEXT):
            return describe(value)
        names_files, self._names_files = self._names_files, True
        try:
            return self._object(value)
        finally:
            self._names_files = names_files

    def _items(self, values: Any) -> str:
        return "[" + ", ".join(map(self._text, values)) + "]"

    def _entries(self, mapping: Mapping[Any, Any]) -> str:
        entries = [f"{self._text(key)}: {self._text(value)}" for key, value in mapping.items()]
        return "{" + ", ".join(sorted(entries)) + "}" + _detail(entries)

    def _object(self, value: Any) -> str:
        if isinstance(value, functools.partial):
            return self._items([value.func, value.args, value.keywords])
        if value is sys.stdout or value is sys.stderr or value is sys.__stdout__ or value is sys.__stderr__:
            return _detail("a standard stream")
        kind = self._text(type(value))
        if any(f"{cls.__module__}.{cls.__qualname__}" in _STATELESS for cls in type(value).__mro__):
            return kind
        if isinstance(value, Stage):
            values = {name: held.value for name, held in state_of(value).items()}
            return kind + self._entries(values) + _detail(self._text(getattr(value, "env", None)))
        if callable(key := getattr(type(value), "resume_key", None)):
            return kind + self._entries({"": key(value)})
        try:
            state = _state(value)
        except RecursionError:
            raise
        except Exception:  # Each class refuses in its own way.
            return self._cannot_see(f"an object of type {type(value).__qualname__}")
        return kind + self._text(state)

    def _definition(self, value: Any, walk: Callable[[Any, str], None]) -> str:
        """A function's or class's name. A number tells apart those that share one, such as lambdas."""
        name = value.__qualname__
        self._namesakes[name] += 1
        number = _detail(self._namesakes[name])
        self._pending.append(lambda: walk(value, number))
        origin = "" if self._is_users(value.__module__) or _is_ours(value.__module__) else value.__module__
        return f"{name}{number}{_detail(origin)}"

    def _module(self, module: types.ModuleType) -> str:
        if not self._is_users(module.__name__) or _is_installed(module.__name__):
            return module.__name__
        members = {name: value for name, value in vars(module).items() if not name.startswith("__")}
        return module.__name__ + self._entries(members)

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if _is_ours(package) or package in sys.stdlib_module_names:
            return False
        return package in self._passed_packages or not _is_installed(module)

    def _is_library_function(self, method: Any) -> bool:
        """Whether a library offers this as a function, although it may be a method of an object of its own."""
        if method.__self__ is None or isinstance(method.__self__, types.ModuleType):
            return True
        home = type(method.__self__).__module__
        return not self._is_users(home) and getattr(sys.modules.get(home), method.__name__, None) is method

    def _class(self, cls: type, number: str) -> None:
        of_stages = issubclass(cls, Stage)
        for position, base in enumerate(base for base in cls.__mro__ if self._is_users(base.__module__)):
            self._in_library = _is_installed(base.__module__)
            for name, value in list(vars(base).items()):
                label = f"{base.__qualname__}.{name}"
                # A stage's settings say only how it runs, and a generated __init__ only stores its fields.
                if of_stages and (name in FIELDS or (name == "__init__" and has_generated_init(base))):
                    continue
                if not name.startswith(("__", "_abc_")) or name in _CONSTRUCTORS:
                    self._note(label, self._named(label, value) + number + _detail(position))
                elif is_written_by_hand(value, base):
                    self._note(label, self._named(label, value) + number)
        if self._is_users(cls.__module__) and hasattr(cls, "model_json_schema"):
            # A pydantic model keeps its fields apart from its attributes.
            with contextlib.suppress(Exception):
                self._note(f"the fields of {cls.__qualname__}", _detail(cls.model_json_schema()))

    def _function(self, function: types.FunctionType, number: str) -> None:
        name, captured, scope = function.__qualname__, _captured(function), function.__globals__
        module = scope.get("__name__")
        self._in_library = _is_installed(module)
        if not self._is_users(module):
            if captured:  # It is a decorator's wrapper, or a library has made it from the user's values.
                self._in_library = False
                self._note(f"what {name} holds", _detail(self._named(name, captured) + number))
            return
        code = Bytecode(function.__code__)
        defaults = self._named(name, [function.__defaults__, function.__kwdefaults__])
        details = _detail([code.layout, self._named(name, vars(function)), number])
        self._note(name, f"{code.text} {defaults}{details}")
        used = code.operands("LOAD_GLOBAL", "LOAD_NAME")
        if not self._in_library:
            self.strings.update(code.strings())
        self.claims_outputs |= "claim_output" in (*used, *code.attributes())
        if "globals" in used:
            self._cannot_see("a variable that it looks up in globals()")
        values = {key: scope[key] for key in used if key in scope} | captured
        if isinstance(file := values.pop("__file__", None), str):
            self.folders.add(os.path.dirname(os.path.abspath(file)))
        for key in sorted(values):
            label = f"{key} in {name}"
            self._note(label, self._variable(label, values[key], code, key) + number)
        package = scope.get("__package__") or ""
        self._imported(
            [found for statement in code.imports() for found in absolute_names(*statement, package)]
        )

    def _variable(self, label: str, value: Any, code: Bytecode, key: str) -> str:
        if isinstance(value, str | PurePath) and all(subpaths := code.subpaths(key)) and not self._in_library:
            self.strings.update(os.path.join(value, subpath) for subpath in subpaths)
            return self._named(label, value, names_files=False)
        return self._reached(label, value, code, key, ())

    def _reached(self, label: str, value: Any, code: Bytecode, key: str, above: tuple[object, ...]) -> str:
        """Of a user's module, only the attributes that the code names count."""
        is_users_module = isinstance(value, types.ModuleType) and self._is_users(value.__name__)
        if not is_users_module or code.uses_whole(key):
            return self._named(label, value)
        if value in above:
            return str(value.__name__)
        members = vars(value)
        texts = [
            self._reached(label, members[a], code, a, (*above, value))
            for a in code.attributes()
            if a in members
        ]
        return str(list(map(without_details, texts))) + _detail(texts)

    def _imported(self, modules: list[str]) -> None:
        for name, path, tree in imported_sources(modules):
            if (label := f"the module {name}") not in self.code:
                self._note(label, ast.dump(tree))
                self.folders.add(str(path.parent))
                constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
                self.strings.update(value for value in constants if isinstance(value, str))


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] in OUR_PACKAGES


def _is_installed(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (module or "", package))
    file = next(filter(None, files), "")
    return package != "__main__" and file.startswith(installed_folders())


def _state(value: Any) -> object:
    """All that a pickle of `value` would hold, which is all that a worker would get."""
    if type(value).__module__.startswith("torch") and hasattr(value, "untyped_storage"):
        data = value.detach().cpu().contiguous()  # A tensor's pickle holds its address.
        return [str(data.dtype), list(data.shape), data.flatten().view(sys.modules["torch"].uint8).numpy()]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # The name of a global, which may be a wrapper around the user's function.
        return [reduced, getattr(value, "__wrapped__", None)]
    make, arguments, *rest = reduced
    rest = [list(part) if isinstance(part, Iterator) else part for part in rest]
    if make.__name__ == "__newobj__" and len(arguments) == 1 and all(part is None for part in rest[1:]):
        return {} if rest[0] is None else rest[0]
    return [make, arguments, *rest]


def _captured(function: types.FunctionType) -> dict[str, Any]:
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            captured[name] = cell.cell_contents
    return captured
