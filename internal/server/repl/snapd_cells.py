"""Runs Python as a notebook does: with await at the top level, shell commands and a last value."""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import re
import sys
from contextlib import suppress
from traceback import TracebackException

import snapd_display

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from types import CodeType
    from typing import Any

CO_COROUTINE = 0x80
MAX_ERROR_TEXT = 100_000


class UsageError(Exception):
    """A line that begins with % and is not supported."""


class Cell:
    count = 0
    loop: AbstractEventLoop | None = None

    def __init__(self, request: dict[str, Any], names: dict[str, Any]) -> None:
        Cell.count += bool(request["code"])
        self.code, self.names, self.file = dedent(request["code"]), names, f"<cell {Cell.count}>"
        self.env_before = {name: os.environ.get(name) for name in request["env"]}
        set_variables(request["env"])
        snapd_display.events.open(request["event"], request["max_event"])
        vars(builtins)["_snapd_command"] = self.command

    def run(self) -> None:
        snapd_display.events.send({"count": Cell.count})
        try:
            value = self.evaluate()
            if value is not None and not self.code.rstrip().endswith(";"):
                vars(builtins)["_"] = value
                snapd_display.show(value, last=True)
        except Exception:
            with suppress(Exception):  # the first error says more
                snapd_display.show_figures()
            raise
        snapd_display.show_figures()

    def fail(self, error: BaseException) -> None:
        value = traceback = "an exception that cannot be shown"
        with suppress(Exception):
            report = TracebackException.from_exception(error)
            frames = [frame for frame in report.stack if not frame.filename.startswith("<snapd_")]
            first = next((i for i, frame in enumerate(frames) if frame.filename.startswith("<cell ")), len(frames))
            report.stack[:] = frames[first:]
            traceback = "".join(report.format())
            value = str(error)
        texts = {
            "name": type(error).__name__,
            "value": value[:MAX_ERROR_TEXT],
            "traceback": traceback[-MAX_ERROR_TEXT:],
        }
        snapd_display.events.send({"error": texts})

    def close(self) -> None:
        snapd_display.events.close()
        set_variables(self.env_before)

    def evaluate(self) -> object:
        linecache.cache[self.file] = (len(self.code), None, self.code.splitlines(True), self.file)
        tree = self.parse()
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        steps = [compile(tree, self.file, "exec", flags, dont_inherit=True)]
        if isinstance(last, ast.Expr):
            steps.append(compile(ast.Expression(last.value), self.file, "eval", flags, dont_inherit=True))
        if any(code.co_flags & CO_COROUTINE for code in steps):
            return self.evaluate_awaiting(steps)
        return [eval(code, self.names) for code in steps][-1]

    def evaluate_awaiting(self, steps: list[CodeType]) -> object:
        """Only a cell that awaits has a running loop, so that any other can call asyncio.run."""
        import asyncio

        async def evaluate() -> object:
            for code in steps:
                value = eval(code, self.names)
                if code.co_flags & CO_COROUTINE:
                    value = await value
            return value

        if not Cell.loop or Cell.loop.is_closed():
            Cell.loop = asyncio.new_event_loop()
        task = Cell.loop.create_task(evaluate())
        try:
            return Cell.loop.run_until_complete(task)
        finally:
            if task.cancel():  # it was interrupted, and must not go on in the next cell
                Cell.loop.run_until_complete(asyncio.wait([task]))

    def parse(self) -> ast.Module:
        """A line is a command only if Python stumbles on it, so that text in strings stays as it is."""
        if script := re.match(r"\s*%%(?:bash|sh)[ \t]*\n", self.code):
            return ast.parse(f"_snapd_command('%bash', {self.code[script.end() :]!r})")
        lines = self.code.split("\n")
        while True:
            try:
                return ast.parse("\n".join(lines), self.file)
            except SyntaxError as error:
                at = min(error.lineno or 1, len(lines)) - 1
                command = re.fullmatch(r"(\s*)(!|%+\w+)(.*)", lines[at])
                if not command:
                    raise
                lines[at] = f"{command[1]}_snapd_command({command[2]!r}, {command[3].strip()!r})"

    def command(self, kind: str, text: str) -> None:
        if kind != "%bash":
            text = re.sub(r"(?<!\$)\{(\w+)\}|\$(\w+)", lambda m: str(self.names.get(m[1] or m[2], m[0])), text)
        if kind in ("!", "%bash", "%pip"):
            import shutil
            import subprocess

            script = f'"$0" -m pip {text}' if kind == "%pip" else text
            status = subprocess.call([shutil.which("bash") or "/bin/sh", "-c", script, sys.executable])
            if status and kind == "%bash":
                raise subprocess.CalledProcessError(status, text)
        elif kind == "%cd":
            os.chdir(os.path.expanduser(text or "~"))
        elif kind != "%matplotlib":  # figures are always shown
            raise UsageError(f"snapd does not support {kind}; it has !, %%bash, %cd, %matplotlib and %pip")


def dedent(code: str) -> str:
    """Takes the indentation of the first line from all that have it."""
    first = re.search(r"^([ \t]*)\S", code, re.MULTILINE)
    return re.sub(f"^{first[1]}", "", code, flags=re.MULTILINE) if first and first[1] else code


def set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
