"""Running the same model on other forms of its operators, as export does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_substitutes: dict[str, Callable[..., Any]] = {}


def substitutable(operator: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    name = operator.__name__

    @wraps(operator)
    def dispatch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return _substitutes.get(name, operator)(*args, **kwargs)

    return dispatch


@contextmanager
def substitute(operators: Mapping[Callable[..., Any], Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, each `substitutable` key of `operators` calls its value instead, in every thread."""
    _substitutes.update({operator.__name__: other for operator, other in operators.items()})
    try:
        yield
    finally:
        _substitutes.clear()
