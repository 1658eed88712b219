"""The guest's side of package repl, for Python 3.8 and later."""

import sys

REQUESTS, STDOUT, STDERR = 3, 4, 5


def serve() -> None:
    # A file in the workspace must not stand in for a module that is needed here, and
    # names are bound now, since the code may patch their modules.
    search_path = sys.path[:]
    sys.path[:] = [entry for entry in search_path if entry]
    import ast
    import linecache
    from contextlib import suppress
    from json import loads
    from os import _exit, devnull, getpid, set_inheritable, write
    from signal import SIGINT, signal
    from traceback import format_exception
    from types import ModuleType

    sys.path[:] = search_path
    main = ModuleType("__main__")
    own_module, sys.modules["__main__"] = sys.modules["__main__"], main
    pid, running = getpid(), False
    cells = None  # in a context, the last of the modules that come before the first request

    def interrupt(*_: object) -> None:
        if running:
            raise KeyboardInterrupt

    def evaluate(code: str, name: str) -> None:
        linecache.cache[name] = (len(code), None, code.splitlines(True), name)
        tree = compile(code, name, "exec", ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        steps = [compile(tree, name, "exec")]
        if last:
            steps.append(compile(ast.Interactive(last), name, "single"))
        for step in steps:
            exec(step, vars(main))

    def load(name: str, source: str) -> ModuleType:
        module = sys.modules[name] = ModuleType(name)
        sys.path[:] = [entry for entry in search_path if entry]
        exec(compile(source, f"<{name}>", "exec"), vars(module))
        sys.path[:] = search_path
        return module

    def describe(error: BaseException) -> str:
        if isinstance(error, SystemExit):
            return "" if error.code in (None, 0) else f"SystemExit: {error.code}\n"
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is vars(own_module):
            trace = trace.tb_next
        return "".join(format_exception(type(error), error, trace))

    def mark(text: str) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):  # the code may have closed or replaced it
                if stream:
                    stream.flush()
        if getpid() != pid:
            _exit(0)  # a child that the code forked
        for fd in (STDERR, STDOUT):  # the daemon may interrupt once it has seen stdout's
            write(fd, text.encode())

    for fd in (REQUESTS, STDOUT, STDERR):
        set_inheritable(fd, False)
    with open(REQUESTS, "rb") as requests:
        for count, line in enumerate(filter(bytes.strip, requests), 1):
            try:
                request = loads(line)
            except ValueError:
                continue  # its sender was cut off
            if "module" in request:
                cells = load(request["module"], request["source"])
                continue
            signal(SIGINT, interrupt)
            cell = cells.Cell(request, vars(main)) if cells else None
            with suppress(Exception):
                if sys.stdin.closed:  # by exit()
                    sys.stdin = open(devnull)  # noqa: SIM115
            try:
                try:
                    running = True
                    mark(request["begin"])
                    if cell:
                        cell.run()
                    else:
                        evaluate(request["code"], f"<run {count}>")
                finally:
                    running = False
            except BaseException as error:
                running = False  # a second signal may have cut the finally short
                if cell:
                    cell.fail(error)
                else:
                    write(STDERR, describe(error).encode(errors="backslashreplace"))
            if cell:
                cell.close()
            mark(request["end"])


serve()
