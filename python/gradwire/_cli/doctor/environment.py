"""What one process knows about its host."""

import dataclasses
import platform
import socket

import torch

import gradwire
from gradwire._extension import native


@dataclasses.dataclass
class HostReport:
    """The lines that the doctor prints for one host."""

    hostname: str
    versions: str
    cipher: str = dataclasses.field(compare=False)  # a measurement
    devices: str
    interfaces: str
    key: str = ""
    master: str = ""
    address: str = ""
    # What keeps a worker from starting here.
    problems: list[str] = dataclasses.field(default_factory=list)

    def lines(self) -> list[str]:
        rows = [
            ("Host", self.hostname),
            ("Versions", self.versions),
            ("Cipher", self.cipher),
            ("Devices", self.devices),
            ("Interfaces", self.interfaces),
            ("Key", self.key),
            ("Master", self.master),
            ("Address", self.address),
            *(("PROBLEM", problem) for problem in self.problems),
        ]
        return [f"{label:<12}{text}" for label, text in rows if text]


def inspect_host(rendezvous: native.MeetingPoint | None) -> HostReport:
    """Without a rendezvous, gives the address for a job that has no master."""
    interfaces = ", ".join(f"{name} {address}" for name, address in native.interfaces())
    report = HostReport(socket.gethostname(), _versions(), _cipher(), _devices(), interfaces)
    report.master = (
        rendezvous.describe() if rendezvous else "none; set MASTER_ADDR to see the address for one"
    )
    try:
        report.key = f"from {native.key_origin()}"
    except RuntimeError as error:
        report.problems.append(str(error))
    try:
        own = (rendezvous or native.MeetingPoint("file:///unopened", 0, 1)).own_address()
        report.address = f"{own.host or 'every interface'} ({own.reason})"
    except RuntimeError as error:
        report.problems.append(str(error))
    return report


def _versions() -> str:
    return (
        f"gradwire {gradwire.__version__} (protocol {native.PROTOCOL_VERSION}), "
        f"torch {torch.__version__}, Python {platform.python_version()}, "
        f"OpenSSL {native.openssl_version()}, Linux {platform.release()}"
    )


def _cipher() -> str:
    speed = f"AES-128-GCM, {native.measure_cipher_speed() / 1e9:.1f} GB/s on one core"
    if not native.would_newer_openssl_be_faster():
        return speed
    return f"{speed}; OpenSSL 3.1 or later is over twice as fast here (docs/guide/installing.md)"


def _devices() -> str:
    names = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        model_of = getattr(torch.get_device_module(accelerator), "get_device_name", None)
        for index in range(torch.accelerator.device_count()):
            model = f" ({model_of(index)})" if model_of else ""
            names.append(f"{accelerator.type}:{index}{model}")
    return ", ".join(names)
