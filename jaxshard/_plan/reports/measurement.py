"""What `jaxshard measure` prints."""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxshard._machine.hardware import Hardware
from jaxshard._machine.record import calibration_of

from ..render.document import Document, Section, Table, columns
from ..render.report import Report, Tables


@dataclass(frozen=True, repr=False)
class Measurement(Report):
    hardware: Hardware

    def _figures(self) -> Iterator[tuple[str, float | None, str]]:
        hardware = self.hardware
        yield "bfloat16 matmuls", hardware.flops, "FLOP/s"
        for name, speed in calibration_of(hardware).rates:
            yield f"{name} matmuls", hardware.flops * speed, "FLOP/s"
        yield "elementwise", hardware.vector_flops, "FLOP/s"
        yield "memory", hardware.memory_bandwidth, "bytes/s"
        yield "from the host", hardware.host_bandwidth, "bytes/s"
        if hardware.device_count != hardware.nodes:
            yield "link", hardware.link_bandwidth, "bytes/s"
            yield "link latency", hardware.link_latency, "s"
        if hardware.nodes > 1:
            yield "network", hardware.network_bandwidth, "bytes/s"
            yield "network latency", hardware.network_latency, "s"

    def _tables(self) -> Tables:
        return {"summary": [dict(zip(("what", "value", "unit"), row)) for row in self._figures()]}

    def _document(self) -> Document:
        rows = [(what, f"{value:.3g}", unit) for what, value, unit in self._figures() if value]
        table = Table(columns("", "#each device", ""), rows)
        return Document(f"Measurement of {self.hardware.name}", [Section("", [table])])
