"""Questions to the Hugging Face hub, each answered within seconds whatever the network does."""

import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

_PATIENT_SECONDS = 10
_BRIEF_SECONDS = 2


@dataclass(frozen=True)
class Listing:
    commit: str
    files: tuple[str, ...]
    # On request, each file's size and hash. That is the SHA-256 of a large file, and git's own for a small one.
    details: dict[str, tuple[int, str]] = field(default_factory=dict, compare=False)


class HubError(Exception):
    """The message says, in a few words, why there is no answer."""


class Hub:
    def __init__(self) -> None:
        self._silent_for = 0  # the longest wait that has gone unanswered; no later question waits it out again

    def listing(
        self, repo: str, kind: Literal["model", "dataset"], revision: str | None, *, patient: bool, sizes: bool = False
    ) -> Listing:
        """The repository's commit and files. Be `patient` unless a local copy is known to serve as well."""
        seconds = _PATIENT_SECONDS if patient else _BRIEF_SECONDS
        if seconds > self._silent_for:
            from huggingface_hub import HfApi

            answers: list[Listing | Exception] = []

            def ask() -> None:
                try:
                    info: Any = HfApi().repo_info(repo, repo_type=kind, revision=revision, timeout=seconds + 1)
                    commit, names = str(info.sha), tuple(file.rfilename for file in info.siblings or ())
                    answers.append(Listing(commit, names, _details(repo, kind, commit) if sizes else {}))
                except Exception as error:  # the client raises its HTTP library's errors as well as its own
                    answers.append(error)

            # The client's own timeout, which is left to end the thread, does not cover a name look-up that hangs.
            thread = threading.Thread(target=ask, daemon=True)
            thread.start()
            thread.join(seconds)
            for answer in answers:
                if isinstance(answer, Exception):
                    raise HubError(describe_failure(answer))
                return answer
            self._silent_for = seconds
        raise HubError("the hub did not answer in time")


def _details(repo: str, kind: str, commit: str) -> dict[str, tuple[int, str]]:
    from huggingface_hub import HfApi, RepoFile

    tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit, repo_type=kind)
    files = (one for one in tree if isinstance(one, RepoFile))
    return {one.path: (one.size, one.lfs.sha256 if one.lfs else one.blob_id) for one in files}


@contextmanager
def bars_only_on_a_terminal() -> Iterator[None]:
    """Hides the progress bars of downloads from a pipe or a log, unless the user has chosen."""
    utils = importlib.import_module("huggingface_hub.utils")
    is_chosen = utils.are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ
    if hide := not (is_chosen or sys.stderr.isatty()):
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            utils.enable_progress_bars()


def is_offline() -> bool:
    """Whether the user has set HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def describe_failure(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:  # it wraps whatever the request met
        return describe_failure(error.__cause__)
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such revision"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, and run `hf auth login`"
    if status in (401, 403, 404):
        return f"the hub does not have it, or does not allow access (HTTP {status})"
    if status is not None:
        return f"the hub answered HTTP {status}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the hub cannot be reached ({type(error).__name__})"
