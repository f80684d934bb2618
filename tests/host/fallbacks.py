"""After an unforeseen exception the pack gives stock's result, which would pass any comparison with stock."""

import logging

import pytest

from sparsp_core.models import mismatch


@pytest.fixture(autouse=True)
def unforeseen(request):
    """The exceptions that the pack has caught so. They fail a test that does not ask for this fixture by name."""
    caught = []

    def note(record):
        if record.msg == mismatch.LOGGED:
            caught.append(record.exc_info[1])
        return True

    logging.root.addFilter(note)
    yield caught
    logging.root.removeFilter(note)
    if caught and "unforeseen" not in request.function.__code__.co_varnames:
        raise AssertionError("The pack left its work to ComfyUI after this exception.") from caught[0]
