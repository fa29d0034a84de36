"""The pytest option `--ptx`, under which kernels that are called on the CPU run as PTX."""

import contextlib

from tests.ptx.kernels import executing


def pytest_addoption(parser):
    group = parser.getgroup("ptx", "the PTX executor")
    group.addoption("--ptx", action="store_true", help="run kernels in the PTX executor, not in Triton's interpreter")
    group.addoption("--ptx-arch", default="sm_90", help="the GPU to plan and compile for (default: sm_90)")
    group.addoption("--ptx-ahead", choices=("first", "last"), help="let this warp of each block run ahead")


def pytest_configure(config):
    if config.option.ptx:
        stack = contextlib.ExitStack()
        stack.enter_context(executing(config.option.ptx_arch, ahead=config.option.ptx_ahead))
        config.add_cleanup(stack.close)
