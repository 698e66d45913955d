"""Compiles Triton kernels for a GPU that is not there, with the very arguments that the product launches them with.

    found = compile_launches(__file__, "launch_all", capability=90)

calls `launch_all()` of that file in a child process, without the interpreter. It launches kernels on CPU tensors, and
each launch is compiled for the target instead of run, so outputs hold nothing. If it yields labels, each names the
launches since the last. The result lists, for each launch, its label, the kernel's name, its PTX and its shared memory.
"""

import inspect
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

# What the GPU with the least shared memory, of those served, lets one program have.
LEAST_SHARED_BYTES = 99 * 1024


def compile_launches(file, function, capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "launches.json"
        command = [sys.executable, __file__, str(file), function, str(capability), str(out)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert child.returncode == 0, child.stderr[-6000:]
        return [SimpleNamespace(**launch) for launch in json.loads(out.read_text())]


def compile_instead_of_running(capability):
    """From here on, a launch calls `triton.compile` and adds the compiled kernel to the list returned."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled.append(run(kernel, *arguments, grid=grid, warmup=True, **options))

    triton.JITFunction.run = compile_only
    return compiled


def _main(file, function, capability, out):
    compiled, launches = compile_instead_of_running(int(capability)), []
    # The file may import gpu_device, which turns the interpreter on.
    sys.modules["gpu_device"] = SimpleNamespace(ON_GPU=False, needs_gpu=lambda test: test)
    labels = runpy.run_path(file)[function]()
    for label in labels if inspect.isgenerator(labels) else [None]:
        launches += [
            {"label": label, "name": kernel.name, "ptx": kernel.asm["ptx"], "shared": kernel.metadata.shared}
            for kernel in compiled
        ]
        compiled.clear()
    Path(out).write_text(json.dumps(launches))


if __name__ == "__main__":
    _main(*sys.argv[1:])
