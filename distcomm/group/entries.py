"""What stands in front of Group's methods: a quick way in for repeated calls, and a guard for calls that do not fit."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from distcomm import _native
from distcomm.plan.parameters import PARAMETERS

Method = TypeVar("Method", bound=Callable[..., Any])


class Signature(NamedTuple):
    """What native/entry.cpp makes a call's stage from."""

    name: str
    parameters: list[str]  # the inputs, `out`, `async_op`, and then the stage's
    defaults: list[Any]
    positional: list[int]  # the parameter that each positional argument gives


def heard_by_all(method: Method) -> Method:
    """A call that does not even fit the signature still takes its turn, so that the other ranks hear of it."""
    name = "Group.split" if method.__name__ == "split" else method.__name__

    @functools.wraps(method)
    def guarded(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # the method was entered
                raise
            misfit = error
        return self._calls.refuse(name, misfit, bool(keywords.get("async_op")))

    return cast(Method, guarded)


def plain_collective(method: Method) -> Method:
    """For a method that only passes its arguments on as one stage. Compiled code does that, unless it is async."""
    _, inputs, *others = inspect.signature(method).parameters.values()
    declared = {parameter.name: parameter for parameter in (inputs, *others)}
    names = [inputs.name, "out", "async_op", *PARAMETERS.get(method.__name__, ())]
    positional = [names.index(name) for name, each in declared.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    signature = Signature(method.__name__, names, [declared[name].default for name in names], positional)
    return cast(Method, functools.update_wrapper(_native.make_entry(heard_by_all(method), signature), method))
