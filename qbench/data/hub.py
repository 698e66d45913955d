"""Questions to the Hugging Face hub, each answered within seconds whatever the network does."""

import threading
from dataclasses import dataclass
from typing import Any, Literal

_PATIENT_SECONDS = 8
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
        """The repository's commit and files. Be `patient` only where there is no local copy to fall back on."""
        seconds = _PATIENT_SECONDS if patient else _BRIEF_SECONDS
        if seconds > self._silent_for:
            from huggingface_hub import HfApi

            answers: list[Listing | str] = []

            def ask() -> None:
                try:
                    info: Any = HfApi().repo_info(repo, repo_type=kind, revision=revision, timeout=seconds)
                    answers.append(Listing(str(info.sha), tuple(file.rfilename for file in info.siblings or ())))
                except Exception as error:  # the client raises its HTTP library's errors as well as its own
                    answers.append(describe_failure(error))

            # The client's own timeout does not cover a name look-up that hangs.
            thread = threading.Thread(target=ask, daemon=True)
            thread.start()
            thread.join(seconds)
            if answers and isinstance(answers[0], Listing):
                return answers[0]
            if answers and "Timeout" not in str(answers[0]):
                raise HubError(answers[0])
            self._silent_for = seconds
        raise HubError("the hub did not answer in time")


def describe_failure(error: BaseException) -> str:
    if type(error).__name__ == "LocalEntryNotFoundError" and error.__cause__:  # it wraps whatever the request met
        return describe_failure(error.__cause__)
    kind, status = type(error).__name__, getattr(getattr(error, "response", None), "status_code", None)
    if kind == "OfflineModeIsEnabled":
        return "HF_HUB_OFFLINE is set"
    if kind == "RevisionNotFoundError":
        return "the hub has no such revision"
    if kind == "GatedRepoError":
        return "it is gated: accept its terms on the hub, and run `hf auth login`"
    if status in (401, 403, 404):
        return f"the hub does not have it, or does not allow access (HTTP {status})"
    if status is not None:
        return f"the hub answered HTTP {status}"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the hub cannot be reached ({kind})"
