"""Lets a test watch and disturb what a run asks of its worker processes."""

from qbench.workers.client import ProcessWorker

_send = ProcessWorker.request


class Request:
    """One call into a worker, which has not been sent yet."""

    def __init__(self, worker, target, arguments, options):
        self.worker, self.target, self.arguments, self.options = worker, target, arguments, options

    @property
    def name(self):
        """The function's or method's name, such as "load", "peak_memory", "compare_with_reference" or "has_room"."""
        if self.target == "measure":
            function = self.arguments[0]
            return (getattr(function, "name", None) or function.__name__).lstrip("_")
        return self.target.rpartition(":")[2].lstrip("_")

    @property
    def artifact(self):
        """What is loaded, with its `kind`, `scheme` and `calibration`. None for any other request."""
        return self.arguments[1] if self.target == "qbench.protocols.pool:_load" else None

    def send(self):
        """The worker's real answer."""
        return _send(self.worker, self.target, *self.arguments, **self.options)

    def ask(self, target, *arguments):
        """Sends the same worker another request, which no hook sees."""
        return _send(self.worker, target, *arguments)


def before_request(monkeypatch, hook):
    """Calls `hook(request)` before each request, in place of any earlier hook.

    If it returns anything but None, that is the answer, and the request is not sent.
    """

    def hooked(worker, target, /, *arguments, **options):
        answer = hook(request := Request(worker, target, arguments, options))
        return request.send() if answer is None else answer

    monkeypatch.setattr(ProcessWorker, "request", hooked)


def record_requests(monkeypatch):
    """A list that every later request is added to."""
    requests = []
    before_request(monkeypatch, requests.append)
    return requests
