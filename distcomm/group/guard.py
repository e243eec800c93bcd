"""A guard in front of Group's methods, for calls that do not even fit the signature."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def heard_by_all(method: Method) -> Method:
    """A call that does not even fit the signature still takes its turn, so that the other ranks hear of it."""
    name = "Group.split" if method.__name__ == "split" else method.__name__

    @functools.wraps(method)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # the method was entered
                raise
            misfit = error
        return arguments[0]._calls.refuse(name, misfit, bool(keywords.get("async_op")))

    return cast(Method, guarded)
