"""Prepare the docstrings for the reference. mkdocs.yml loads this."""

import importlib
import re

import griffe

DOCTEST = re.compile(r"^( *)>>> .*(?:\n.*\S.*)*", re.MULTILINE)  # up to the next blank line


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: object) -> None:
        """Fence doctests. Markdown would read `>>>` as a quotation, and `[0]` as a link."""
        if obj.path == "funcopt":  # its page has two sections, and each would repeat it
            obj.docstring = None
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)

    def on_module_members(self, *, mod: griffe.Module, **kwargs: object) -> None:
        """A public module works out its `__all__` when it is imported."""
        if "._" not in mod.path:
            names = importlib.import_module(mod.path).__all__
            mod.exports = [x for x in names if x in mod.members or mod.path != "funcopt.optim"]

    def on_class_members(self, *, cls: griffe.Class, **kwargs: object) -> None:
        """List a named tuple's fields, which are the names that `tree.get` takes."""
        if cls.docstring and cls.attributes and "NamedTuple" in map(str, cls.bases):
            fields = ", ".join(f"`{name}`" for name in cls.attributes)
            cls.docstring.value += f"\n\nFields: {fields}."
