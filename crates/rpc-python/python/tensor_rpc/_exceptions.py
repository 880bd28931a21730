"""A handler's exception, as it travels to its caller."""

import contextlib
import sys
import traceback

from ._names import resolve

# The text, and the names of the exception's class and of its bases.
Report = tuple[str, tuple[str, ...]]


def report(error: BaseException, worker: str, rank: int) -> Report:
    """Also prints it, since nobody may be waiting for the result."""
    lines = "".join(traceback.format_exception(error))
    text = f"On WorkerInfo(id={rank}, name={worker}):\n{_headline(error)}\n{lines}"
    text = text.encode(errors="backslashreplace").decode()
    print(text, file=sys.stderr)
    classes = [class_ for class_ in type(error).__mro__ if issubclass(class_, Exception)]
    return text, tuple(f"{class_.__module__}:{class_.__qualname__}" for class_ in classes)


def _headline(error: BaseException) -> str:
    """As `repr`, with the message as it was written."""
    match error.args:
        case (str(message),):
            return f"{type(error).__name__}('{message}')"
    return repr(error)


def rebuild(report: Report) -> Exception:
    """An exception of the same class or, if that is unknown here, of its nearest base."""
    text, names = report
    for name in names:
        with contextlib.suppress(AttributeError, ImportError):
            class_ = resolve(name)
            try:
                exception: Exception = class_(text)
            except Exception as error:
                return RuntimeError(
                    f"Failed to create original exception type. Error msg was {error} "
                    f"Original exception on remote side was {text}"
                )
            return exception
    return RuntimeError(text)
