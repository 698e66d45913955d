"""typer's usage errors, whose classes are click's in some releases and a private copy of them in others."""


def usage_error(error: Exception) -> tuple[str, str] | None:
    """Returns the message of a usage error and the command that it is about, or None for any other error."""
    if not callable(describe := getattr(error, "format_message", None)):
        return None
    context = getattr(error, "ctx", None)
    return describe(), context.command_path if context else "qbench"
