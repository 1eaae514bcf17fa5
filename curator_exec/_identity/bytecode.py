"""What a function's bytecode does and names. Comments, docstrings and line numbers leave no trace in it."""

from __future__ import annotations

import bisect
import dis
import inspect
import itertools
import types
from collections.abc import Iterator

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR")
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Bytecode:
    """The instructions of a function, with those of its inner functions in their places.

    Attributes:
        text: The instructions and their operands.
        layout: What they do not show: the order of the parameters, and what each `try` covers.
    """

    def __init__(self, code: types.CodeType) -> None:
        self.layout: list[object] = []
        listed = list(self._listed(code))
        self.text = str([(step.opname, operand) for step, operand in listed])
        self._steps = [step for step, _ in listed]

    def operands(self, *opnames: str) -> set[str]:
        """The operands of the instructions with these names."""
        return {step.argval for step in self._steps if step.opname in opnames}

    def attributes(self) -> list[str]:
        """The names of the attributes that it reads."""
        return sorted(self.operands(*_LOADS_ATTRIBUTE))

    def uses_whole(self, name: str) -> bool:
        """Whether it does anything with the variable or attribute `name` but read an attribute of it."""
        return any(
            step.opname in (*_LOADS_VARIABLE, *_LOADS_ATTRIBUTE)
            and step.argval == name
            and following.opname not in _LOADS_ATTRIBUTE
            for step, following in itertools.pairwise(self._steps)
        )

    def subpaths(self, variable: str) -> list[str]:
        """The literal that each use of `variable` joins to it, as `ROOT / "lists"` does. It is "" for any other use."""
        uses = (
            at for at, s in enumerate(self._steps) if s.opname in _LOADS_VARIABLE and s.argval == variable
        )
        return [_joined_literal(self._steps[at - 1], self._steps[at + 1 : at + 20]) for at in uses]

    def imports(self) -> Iterator[tuple[str, int, tuple[str, ...]]]:
        """For each import statement: the module, the number of its leading dots, and the names taken from it."""
        for level, members, step in zip(self._steps, self._steps[1:], self._steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield step.argval, level.argval, members.argval or ()

    def strings(self) -> Iterator[str]:
        """Its string literals, except subscripts as in `row["text"]`."""
        for step, following in zip(self._steps, [*self._steps[1:], self._steps[0]], strict=True):
            if step.opname in ("LOAD_CONST", "RETURN_CONST") and following.opname not in _SUBSCRIPTS:
                items = step.argval if isinstance(step.argval, tuple | frozenset) else [step.argval]
                yield from (item for item in items if isinstance(item, str))

    def _listed(self, code: types.CodeType) -> Iterator[tuple[dis.Instruction, str]]:
        kept = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
        offsets = [step.offset for step in kept]
        handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self.layout += [
            code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
            code.co_flags & _STARRED,
            [[bisect.bisect_left(offsets, at) for at in (h.start, h.end, h.target)] for h in handlers],
        ]
        for step in kept:
            operand = step.argval
            if isinstance(operand, types.CodeType):
                yield from self._listed(operand)
            elif step.opcode in dis.hasjrel:
                yield step, str(bisect.bisect_left(offsets, operand))
            elif step.opname == "KW_NAMES":  # Python 3.11 does not look these up.
                self.layout.append(code.co_consts[step.arg or 0])
                yield step, repr(operand)
            else:
                yield step, repr(sorted(map(repr, operand)) if isinstance(operand, frozenset) else operand)


def _joined_literal(before: dis.Instruction, after: list[dis.Instruction]) -> str:
    """Reads `X / "a" / "b"`, `os.path.join(X, "a")`, `Path(X, "a")` and `f"{X}/a"`, given what surrounds X."""
    literals = [
        step.argval if step.opname == "LOAD_CONST" and type(step.argval) is str else "" for step in after
    ]
    if before.argval in ("join", "Path") and before.opname.startswith("LOAD_") and literals[0]:
        return "/".join(itertools.takewhile(bool, literals))
    if after[0].opname in ("FORMAT_VALUE", "FORMAT_SIMPLE") and literals[1].startswith("/"):
        return (literals[1] if after[2].opname == "BUILD_STRING" else literals[1].rpartition("/")[0]).strip(
            "/"
        )
    divided = (
        text if step.argrepr == "/" else "" for text, step in zip(literals[::2], after[1::2], strict=False)
    )
    return "/".join(itertools.takewhile(bool, divided))
