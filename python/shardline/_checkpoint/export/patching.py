"""Temporary changes to objects of the program and of its libraries."""

import sys
from collections.abc import MutableMapping
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """Reverts its changes on exit, in reverse order."""

    def set_item(self, table: MutableMapping[Any, Any], key: object, value: object) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Does not import the module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
