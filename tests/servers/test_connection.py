"""Keys, addresses, retries and time-outs."""

import logging
import socket
from pathlib import Path

import pytest
import torch

import qbench
from mock_server import served_table
from qbench.backends.server.connection import Connection, ServerError
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.endpoint import Endpoint, parse_url
from qbench_quantizers.planning.scheme import parse_scheme
from suite_files import write_fake_suite

KEY = 'sk-Zq7/xV"0pL9mW2rT5yB8'
KEYED = {"api_key_env": "SERVER_KEY"}
FIDELITY = "[fidelity]\ntokens = 64\ncontext = 16\n"


def everything_written(folder):
    return "".join(file.read_text(errors="replace") for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("fault", [None, (401, KEY), (400, f"bad key {KEY[:14]}"), (503, "x" * 185 + KEY)])
def test_the_key_is_sent_and_reaches_no_output(serve, project, cli, monkeypatch, caplog, fault):
    monkeypatch.setenv("SERVER_KEY", f"{KEY}\n")
    caplog.set_level(logging.DEBUG)
    mock = serve(key=KEY, faults=[fault] * 99 if fault else [], models=(f"model-of-{KEY}",))
    write_fake_suite(project, served_table(mock.url, **KEYED), FIDELITY, schemes=["served"])
    done = cli("run", "suite.toml", "-v")
    assert (done.code == 0) == (fault is None)
    assert {headers["Authorization"] for _, headers, _ in mock.requests} == {f"Bearer {KEY}"}
    written = (
        done.output + caplog.text + everything_written(project / "results") + everything_written(project / "../cache")
    )
    assert [run for at in range(len(KEY) - 7) if (run := KEY[at : at + 8]) in written] == []


@pytest.mark.parametrize(
    "text",
    [
        "schemes = ['s']\n[scheme.s]\nurl = 'http://me:hunter2@127.0.0.1:1/v1'",
        "schemes = ['s']\n[scheme.s]\nurl = 'http://127.0.0.1:1/v1?key=hunter2'",
        "schemes = ['s']\n[scheme.s]\nurl = 'htp:/hunter2'",
        "schemes = ['s']\n[scheme.s]\nurl = 'http://127.0.0.1:1'\napi_key_env = 'sk_hunter2'",
        "schemes = ['s']\n[scheme.s]\nurl = 'http://127.0.0.1:1'\napi_key = 'hunter2'",
        "schemes = ['http://me:hunter2@127.0.0.1:1/v1']",
    ],
)
def test_a_secret_typed_into_the_suite_is_refused_and_not_repeated(project, cli, text):
    Path("m.fake").write_text("{}")
    Path("suite.toml").write_text(f"models = ['m.fake']\n{text}")
    done = cli("run", "suite.toml")
    assert done.code == 4
    assert "hunter2" not in done.output + everything_written(project / "results")


@pytest.mark.parametrize(("value", "words"), [("", "SERVER_KEY is not set"), ("a\nhunter2", "holds a line break")])
def test_a_missing_or_broken_key_sends_nothing(serve, measure, monkeypatch, value, words):
    monkeypatch.setenv("SERVER_KEY", value)
    cell = measure(mock := serve(), keys=KEYED)
    assert words in cell.reason
    assert "hunter2" not in cell.reason
    assert mock.requests == []


def test_no_key_is_sent_unless_the_suite_names_one(serve, measure, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "api_key_env" in measure(mock := serve(key=KEY)).reason
    assert not any("Authorization" in headers for _, headers, _ in mock.requests)


def test_a_redirect_is_not_followed(serve, measure, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", KEY)
    other = serve()
    cell = measure(serve(faults=[(307, "", {"Location": f"{other.url}/models"})]), keys=KEYED)
    assert "redirects" in cell.reason
    assert other.requests == []


@pytest.mark.parametrize(
    ("faults", "waits", "succeeds"),
    [
        ([(429, "busy", {"Retry-After": 7}), (503, "loading"), (500, "oops")], [7, 2, 3], True),
        (
            [(429, "busy", {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), (502, "", {"Retry-After": "nan"})],
            [0, 2],
            True,
        ),
        ([(503, "down")] * 9, [1, 2, 3, 4], False),
        ([(429, "tomorrow", {"Retry-After": 86_400})], [], False),
        ([(400, "wrong")], [], False),
    ],
)
def test_retries_are_bounded_and_follow_retry_after(serve, monkeypatch, faults, waits, succeeds):
    slept, mock = [], serve(faults=list(faults))
    monkeypatch.setattr("qbench.backends.server.connection.BACK_OFF", (1, 2, 3, 4))
    monkeypatch.setattr("qbench.backends.server.connection.time.sleep", slept.append)
    connection = Connection(Endpoint(mock.url))
    if succeeds:
        assert connection.ask(f"{mock.url}/models")["data"]
    else:
        with pytest.raises(ServerError, match=f"HTTP {faults[0][0]}: {faults[0][1]}"):
            connection.ask(f"{mock.url}/models")
    assert (slept, len(mock.requests)) == (waits, len(waits) + 1)


def test_a_silent_server_times_out_and_a_dead_one_spares_the_other_cells(project, monkeypatch):
    monkeypatch.setenv("QBENCH_SERVER_TIMEOUT", "0.05")
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        sockets = {"silent": silent, "dead": dead}
        tables = [served_table(f"http://127.0.0.1:{one.getsockname()[1]}", name) for name, one in sockets.items()]
        cells = qbench.run(write_fake_suite(project, *tables, FIDELITY, schemes=[*sockets, "int8"])).cells
    assert [cell.status for cell in cells] == ["passed", "error", "error", "passed"]
    assert "did not answer within 0.05 s" in cells[1].reason
    assert "cannot be reached" in cells[2].reason


def test_the_served_model_must_be_one_that_is_listed(serve, measure):
    mock = serve(models=("small:latest", "large"))
    assert "Name one in `served_model`: small:latest, large." in measure(mock).reason
    assert 'Did you mean "large"' in measure(mock, keys={"served_model": "larg"}).reason
    assert measure(mock, keys={"served_model": "small"}).protocol["server"]["model"] == "small:latest"


@pytest.mark.parametrize("given", ["HTTP://h:1", "http://h:1/", " http://h:1/v1/", "http://h:1/v1/chat/completions"])
def test_spellings_of_one_address(given):
    assert parse_url(given) == "http://h:1/v1"


def test_a_leaderboard_holds_no_address_and_none_of_the_servers_words(serve, project, cli, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", KEY)
    good, bad = serve(models=("srv/acme-secret",)), serve(faults=[(400, "no route to acme-secret.corp")])
    host = good.url.split("/")[2]
    tables = served_table(good.url, f'"{host}"', served_model="srv/acme-secret", **KEYED), served_table(bad.url)
    qbench.run(write_fake_suite(project, *tables, FIDELITY, schemes=[host, "served"]))
    assert cli("leaderboard", "results/suite", "--out", "board").code == 0
    published = everything_written(project / "board")
    assert "unnamed server 1" in published
    assert [one for one in (host, bad.url.split("/")[2], "acme-secret", "SERVER_KEY") if one in published] == []


def test_what_needs_weights_refuses_a_server():
    with pytest.raises(qbench.QbenchError, match="a server does not give out its weights"):
        plan_model(torch.nn.Linear(4, 4), parse_scheme({"url": "http://127.0.0.1:1"}))


def test_a_servers_error_does_not_bring_the_users_text_into_results(serve):
    question = "What is the salary of our chief engineer?"
    mock = serve(faults=[(400, f"bad role in {{'content': '{question}'}}")])
    with pytest.raises(ServerError, match="bad role in") as raised:
        Connection(Endpoint(mock.url)).ask(f"{mock.url}/chat/completions", {"messages": [{"content": question}]})
    assert "salary" not in str(raised.value)


def test_a_dummy_key_changes_no_reply(serve, measure, pairs, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "e")
    table = pairs.exact.copy()
    table[:, ord("e") + 3] += 100
    monkeypatch.setattr("qbench.backends.fake.FakeModel.logits", lambda self, ids, first: iter([table[ids[first:]]]))
    assert measure(serve(table, key="e"), FIDELITY, keys=KEYED).value("reply_agreement") == 1
