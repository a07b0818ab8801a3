"""Turns any exception into an error that a caller may see."""

import logging

from aviary.api.records import annotate
from aviary.errors import AviaryError
from aviary.storage.store import StorageError

logger = logging.getLogger(__name__)


def as_known_error(error: Exception) -> AviaryError:
    """Return an error that is safe to show the caller, and note it in the request's record.

    An unexpected or storage error is logged, and replaced. Every protocol reports failures through here.
    """
    if not isinstance(error, AviaryError):
        logger.error("A request failed unexpectedly.", exc_info=error)
        error = AviaryError("The server failed on this request. Its log has the cause.")
    elif isinstance(error, StorageError):
        logger.error("A request could not use the service's state: %s", error)
        error = StorageError("The service's storage failed on this request. Its log has the cause.")
    annotate(error=error.code)
    return error
