"""What qbench.compat.typer relies on in typer."""

import pytest
import typer

from qbench.compat.typer import usage_error


@pytest.mark.parametrize(("words", "named"), [(["--nope"], "--nope"), ([], "COUNT"), (["many"], "COUNT")])
def test_a_usage_error_gives_its_message_and_its_command(words, named):
    app = typer.Typer(add_completion=False)

    @app.command()
    def repeat(count: int):
        pass

    with pytest.raises(Exception) as raised:  # noqa: PT011 - its class is what differs between releases
        typer.main.get_command(app).make_context("tool", words)
    message, command = usage_error(raised.value)
    assert named.lower() in message.lower()
    assert command == "tool"


def test_another_error_is_no_usage_error():
    assert usage_error(ValueError("no")) is None
