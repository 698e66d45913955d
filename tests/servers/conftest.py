"""A mock server over the fake backend's model, so that a whole run takes a fraction of a second."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import ByT5Tokenizer

import qbench
from mock_server import MockServer, served_table, serving
from suite_files import write_fake_suite


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("qbench.backends.server.connection.BACK_OFF", (0, 0, 0, 0))


@pytest.fixture
def pairs():
    """The logits after each token: the fake baseline's, and those of a model near it."""
    exact, noise = (np.random.default_rng(seed).standard_normal((384, 384), np.float32) for seed in (0, 1))
    return SimpleNamespace(exact=exact, near=exact + 0.3 * noise)


@pytest.fixture
def serve(project, pairs):
    with ExitStack() as stack:

        def start(table=pairs.near, **options):
            return stack.enter_context(serving(MockServer(lambda ids: table[ids], ByT5Tokenizer(), (1,), **options)))

        yield start


@pytest.fixture
def measure(project):
    """Runs a suite of one server, and returns its cell."""

    def run(mock, *sections, keys=None, **options):
        suite = write_fake_suite(project, served_table(mock.url, **keys or {}), *sections, schemes=["served"])
        return qbench.run(suite, **options).cells[1]

    return run
