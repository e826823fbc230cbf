import argparse

from bankml.cli.common import say
from bankml.errors import BankmlError
from bankml.gpu.device import Device, candidates, devices
from bankml.gpu.layout import FORMATS
from bankml.gpu.rungs import rungs_on
from bankml_kernels.matmul.kernel import GGML_ORDER

EXIT_REFUSED = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    passed = [_describe(device) for device in devices()]
    if best := candidates(software=False):
        say(f"Kernels such as split_fast use {best[0].index}: {best[0].name}.")
    else:
        print(
            "There is no GPU to use." + " A software renderer is never chosen automatically." * bool(passed)
        )
    return 0 if all(passed) else EXIT_REFUSED


def _describe(device: Device) -> bool:
    say(f"{device.index}: {device.name}; {device.kind}; {device.driver}")
    try:
        print(f"   fma is {'fused' if device.fused_fma else 'not fused, so exact shaders compute it'}")
        for name, format in FORMATS.items():
            for exact in dict.fromkeys(rung.order == GGML_ORDER for rung in rungs_on(device, name)):
                device._self_tested(format, exact)
                print(f"   {name} {'exact' if exact else 'fast'} passes conformance")
    except BankmlError as error:
        say(f"   {error}")
        return False
    return True
