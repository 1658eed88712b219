"""Sends a cell's values to the daemon, in every form that they have. It imports no library before the cell has."""

from __future__ import annotations

import builtins
import sys
from _thread import RLock  # type: ignore[attr-defined, unused-ignore]
from binascii import b2a_base64
from contextlib import suppress
from functools import wraps
from io import BytesIO
from json import dumps
from os import getpid, write

import snapd_charts

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

STDOUT, STDERR = 4, 5
PIECE = 4000
MAX_TABLE_CELLS = 1_000_000

METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
}


class Events:
    """The way to the daemon, which is open while a cell runs."""

    def __init__(self) -> None:
        self.mark, self.max_size, self.pid, self.lock = "", 0, getpid(), RLock()

    def open(self, mark: str, max_size: int) -> None:
        self.mark, self.max_size = mark, max_size

    def close(self) -> None:
        with self.lock:
            self.mark = ""

    def send(self, event: dict[str, Any]) -> None:
        if getpid() != self.pid:
            return  # a child that the code forked
        text = dumps(event)
        with self.lock:
            if self.mark:
                try:
                    for at in range(0, len(text), PIECE):
                        write(STDOUT, f"{self.mark}{text[at : at + PIECE]}\n".encode())
                finally:
                    write(STDOUT, f"{self.mark}\n".encode())


events = Events()


def note(text: str) -> None:
    write(STDERR, f"snapd: {text}\n".encode(errors="replace"))


def plain(value: Any) -> Any:
    """Returns a value as JSON can hold it, or raises TypeError."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else None  # JSON has no NaN or infinity
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def columns_of(table: Any) -> dict[str, list[Any]]:
    def entry(value: object) -> Any:
        try:
            return plain(value)
        except TypeError:
            return str(value)

    return {
        str(name): [None if missing else entry(value) for value, missing in zip(column, column.isna())]  # noqa: B905
        for name, column in table.items()
    }


def forms_of(value: Any) -> dict[str, Any]:
    forms: dict[str, Any] = {"text/plain": repr(value)}

    def call(method: str, **arguments: None) -> Any:
        # Asking the type spares classes, and objects that claim to have every attribute.
        if hasattr(type(value), method):
            try:
                form = getattr(value, method)(**arguments)
                return form[0] if isinstance(form, tuple) else form  # the rest is metadata
            except NotImplementedError:
                pass
            except Exception as error:
                note(f"{method} failed: {error!r}")

    if isinstance(value, (list, dict)):
        with suppress(Exception):
            forms["application/json"] = plain(value)
    forms.update({kind: call(method) for kind, method in METHODS.items() if hasattr(type(value), method)})
    forms.update(call("_repr_mimebundle_", include=None, exclude=None) or {})
    if is_a(value, "pandas", "DataFrame"):
        if value.size <= MAX_TABLE_CELLS:
            forms["e2b/data"] = columns_of(value)
        else:
            note(f"the data of a table with over {MAX_TABLE_CELLS} values was left out")
    elif is_a(value, "matplotlib.figure", "Figure"):
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(value)  # or the end of the cell would show it again
        value.savefig(png := BytesIO(), format="png", bbox_inches="tight")
        forms["image/png"] = png.getvalue()
        with suppress(Exception):  # the picture is enough for a figure that cannot be read
            forms["e2b/chart"] = snapd_charts.chart_of(value)
    return forms


def show(value: Any, last: bool = False, raw: bool = False) -> None:
    forms = {
        kind: b2a_base64(form, newline=False).decode() if isinstance(form, bytes) else plain(form)
        for kind, form in (value if raw else forms_of(value)).items()
        if form is not None
    }
    sizes = {kind: len(dumps({kind: form})) for kind, form in forms.items()}
    while sum(sizes.values()) > events.max_size - 100:
        largest = max(sizes, key=sizes.__getitem__)
        del forms[largest], sizes[largest]
        note(f"the form {largest} of a result was left out, since it is too large")
    events.send({"result": {"forms": forms, "last": last}})


def display(*values: object, raw: bool = False, **_: object) -> None:
    """Adds values to the results of the cell. If raw, each is a dict from media types to data."""
    for value in values:
        show(value, raw=raw)


def show_figures(*_: object, **__: object) -> None:
    """Adds the open figures to the results of the cell, and closes them."""
    if helpers := sys.modules.get("matplotlib._pylab_helpers"):
        for manager in sorted(helpers.Gcf.get_all_fig_managers(), key=lambda manager: manager.num):
            helpers.Gcf.destroy(manager)
            if manager.canvas.figure.axes:
                show(manager.canvas.figure)


def adapt_pillow(module: Any) -> None:
    save = module.Image.save

    @wraps(save)
    def save_and_show(image: object, fp: object, *arguments: object, **options: object) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            show(image)

    module.Image.save, module.Image.show = save_and_show, lambda image, *_, **__: show(image)


ADAPTERS = {
    "IPython.core.display_functions": lambda module: setattr(module, "display", display),
    "matplotlib.figure": lambda module: setattr(module.Figure, "show", lambda figure, *_, **__: show(figure)),
    "matplotlib.pyplot": lambda module: setattr(module, "show", show_figures),
    "PIL.Image": adapt_pillow,
}


class Adapting:
    """A finder of modules that applies ADAPTERS to what the other finders load."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in ADAPTERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if load := getattr(loader, "exec_module", None):

            def load_and_adapt(module: Any) -> None:
                load(module)
                if module.__name__ == name:  # a loader may serve many
                    ADAPTERS[name](module)

            loader.exec_module = load_and_adapt
        return spec


sys.meta_path.insert(0, Adapting())
vars(builtins)["display"] = display
