"""A Griffe extension, which shows the API reference what a caller sees."""

import ast

import griffe


def _show_setting(field, parameter):
    """A field of `Config` is `setting(default, summary, ...)`."""
    default, summary = field.value.arguments[:2]
    parameter.default = field.value = None if str(default) == "MISSING" else default
    if isinstance(summary, str):  # not an f-string, which only running the code could fill in
        field.docstring = griffe.Docstring(ast.literal_eval(summary), parent=field)


class CallersView(griffe.Extension):
    def on_object(self, *, obj, **_):
        if obj.docstring:  # only the plural is rendered as code
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_class(self, *, cls, **_):
        init = cls.members.get("__init__")
        if init is None:
            return
        init.parameters = griffe.Parameters(*(p for p in init.parameters if p.name[0] != "_"))
        for parameter in init.parameters:
            if str(parameter.default).startswith("setting("):
                _show_setting(cls[parameter.name], parameter)
