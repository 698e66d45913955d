"""`qbench plan`."""

from qbench.cli import options


def plan(model: options.Model, scheme: options.Scheme, trust_remote_code: options.TrustRemoteCode = False) -> None:
    """Print each parameter's format, bytes and reason. Loads no weights."""
    from qbench.cli.lines import print_lines
    from qbench.cli.progress import make_console, print_notices
    from qbench.report.text import listed
    from qbench.report.views.terminal import print_plan
    from qbench.standalone.models import find_model
    from qbench.standalone.plan import plan_scheme
    from qbench.standalone.schemes import find_scheme
    from qbench.store.results import BASELINE

    chosen, suite = find_scheme(scheme, trust_remote_code)
    ref = find_model(model, suite, any_workload=True, trust_remote_code=trust_remote_code)
    rows, quantizers, notices = plan_scheme(ref, chosen, trust_remote_code)
    print_lines([f"{ref.name}::{chosen.name if chosen else BASELINE}"])
    print_plan(rows, make_console())
    print_lines(f"{kind}: {listed(modules, 3)}." for kind, modules in quantizers.items())
    print_notices(notices)
