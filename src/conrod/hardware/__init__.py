"""A processor as plain data: lanes, registers, caches and rates."""

from conrod.hardware.cpu import Cpu
from conrod.hardware.detect import can_run, host_cpu, named_cpu

__all__ = ["Cpu", "can_run", "host_cpu", "named_cpu"]
