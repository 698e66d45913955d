"""Temporary patches of the `datasets` library, which has no arguments for these."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import datasets


def loading_through(load: Callable[..., Any]) -> AbstractContextManager[Any]:
    """lm-eval's tasks call `datasets.load_dataset` themselves, and offer no other way to say where data is."""
    return mock.patch.object(datasets, "load_dataset", load)


def offline_if(condition: bool) -> AbstractContextManager[Any]:
    """Offline, the library goes straight to its own cache instead of retrying. A user's setting is never lifted."""
    return mock.patch.object(datasets.config, "HF_HUB_OFFLINE", condition or datasets.config.HF_HUB_OFFLINE)


def not_counting_downloads() -> AbstractContextManager[Any]:
    """The library would report each use of a reader of local files to the hub."""
    return mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
