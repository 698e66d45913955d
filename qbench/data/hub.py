"""Questions to the Hugging Face hub, each answered within seconds whatever the network does."""

import threading
from dataclasses import dataclass
from typing import Any, Literal

_PATIENT_SECONDS = 10
_BRIEF_SECONDS = 2


@dataclass(frozen=True)
class Listing:
    commit: str
    files: tuple[str, ...]


class HubError(Exception):
    """The message says, in a few words, why there is no answer."""


class Hub:
    def __init__(self) -> None:
        self._silent_for = 0  # the longest wait that has gone unanswered; no later question waits it out again

    def listing(self, repo: str, kind: Literal["model", "dataset"], revision: str | None, *, patient: bool) -> Listing:
        """The repository's commit and files. Be `patient` unless a local copy is known to serve as well."""
        seconds = _PATIENT_SECONDS if patient else _BRIEF_SECONDS
        if seconds > self._silent_for:
            from huggingface_hub import HfApi

            answers: list[Listing | Exception] = []

            def ask() -> None:
                try:
                    info: Any = HfApi().repo_info(repo, repo_type=kind, revision=revision, timeout=seconds + 1)
                    answers.append(Listing(str(info.sha), tuple(file.rfilename for file in info.siblings or ())))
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
