"""The errors of calls, and a handler's exception as it travels to its caller."""

import contextlib
import sys
import traceback

from ._names import resolve

# The text, and the names of the exception's class and of its bases.
Report = tuple[str, tuple[str, ...]]

# The attribute with the text that one of ours was made from.
_TEXT = "_rpc_text"
_OPENING = "On WorkerInfo(id="
# The characters at each end of a traceback that has gone through many workers.
_KEPT = 8000


class CallTimeoutError(RuntimeError):
    """The call's timeout has passed. Its text says whether it may have run."""


class LinkBrokenError(RuntimeError):
    """The link broke under the call, which may have run. The next call dials again."""


class PeerDeadError(RuntimeError):
    """The worker that was called has crashed, or stayed silent past the heartbeat limit."""


class PeerLeftError(RuntimeError):
    """The worker that was called has shut down."""


# They speak of one call. Passed on from a nested call, they would be taken for the outer one's.
_OF_ONE_CALL = CallTimeoutError, LinkBrokenError, PeerDeadError, PeerLeftError


def report(error: BaseException, worker: str, rank: int) -> Report:
    """Also prints it, since nobody may be waiting for the result."""
    lines = "".join(traceback.format_exception(error))
    headline = _headline(error)
    if _OPENING in lines:
        # It passes another worker's report on, which would otherwise double at each hop.
        headline = type(error).__name__
        if len(lines) > 2 * _KEPT:
            lines = f"{lines[:_KEPT]}\n[...]\n{lines[-_KEPT:]}"
    text = f"{_OPENING}{rank}, name={worker}):\n{headline}\n{lines}"
    text = text.encode(errors="backslashreplace").decode()
    print(text, file=sys.stderr)
    lineage = type(error).__mro__
    classes = [it for it in lineage if issubclass(it, Exception) and it not in _OF_ONE_CALL]
    return text, tuple(f"{class_.__module__}:{class_.__qualname__}" for class_ in classes)


def _headline(error: BaseException) -> str:
    """As `repr`, with the message as it was written."""
    match error.args:
        case (str(message),):
            return f"{type(error).__name__}('{message}')"
    try:
        return repr(error)
    except Exception:
        return type(error).__name__


def rebuild(report: Report) -> Exception:
    """An exception of the same class or, if that is unknown here, of its nearest base."""
    text, names = report
    for name in names:
        # Importing its module can raise anything.
        with contextlib.suppress(Exception):
            return _make(resolve(name), text)
    return RuntimeError(text)


def _make(class_: type[Exception], text: str) -> Exception:
    try:
        exception = class_(text)
    except Exception as error:
        return _make(
            RuntimeError,
            f"Failed to create original exception type. Error msg was {error} "
            f"Original exception on remote side was {text}",
        )
    vars(exception)[_TEXT] = text
    if not _shows(exception, text):
        exception.__cause__ = RuntimeError(text)
    return exception


def _shows(exception: Exception, text: str) -> bool:
    """A class may ignore its argument, or have a `__str__` of its own."""
    with contextlib.suppress(Exception):
        return text in str(exception) or repr(text) in str(exception)
    return False


def twin(error: Exception) -> Exception:
    """A new exception of the same class and text, which holds no frames."""
    return _make(type(error), vars(error).get(_TEXT) or str(error))


def detached(error: Exception) -> Exception:
    """What to raise in place of an exception that a future has raised.

    Torch's future keeps it where the garbage collector cannot see. With a traceback it would keep
    the waiter's frames in turn, and so the future, for good.
    """
    if _TEXT not in vars(error):
        return error
    error.__traceback__ = error.__context__ = None
    return twin(error)
