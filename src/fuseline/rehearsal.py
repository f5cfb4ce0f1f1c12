"""Whether this thread is making a call only so that it is compiled. Such a call must leave no mark."""

from contextvars import ContextVar

IS_REHEARSING = ContextVar("is_rehearsing", default=False)
