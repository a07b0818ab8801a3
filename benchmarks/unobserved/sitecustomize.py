"""Takes the counting, the log and the traces out of a service, to give observability.py its baseline."""

from aviary.api.observability.journal import JournalMiddleware
from aviary.api.observability.observed import ObservedBackend

ObservedBackend.start = lambda self, model, request: self._backend.start(model, request)
JournalMiddleware.__call__ = lambda self, scope, receive, send: self._app(scope, receive, send)
