"""One of two processes that detect and measure their hardware: `hardware_worker.py PORT PROCESS`."""

import sys

import jax

import meshpar as mp
from meshpar.hardware import detect, measure
from process_worker import connect, report

if __name__ == "__main__":
    port, process = map(int, sys.argv[1:])
    connect(port, process)
    detect._limit = lambda _: (3 + process) * 10**9
    measure.CALL_SECONDS, measure.SAMPLE_SECONDS, measure.MOST_BYTES = 0.003, 0.01, 1 << 18
    if process == 0:
        report("alone", repr(mp.Hardware.detect()))
        try:
            mp.Hardware.measure(jax.devices()[4:])
        except mp.ShardingError as error:
            report("not its own", str(error))
    report("measured", repr(mp.Hardware.measure()))
    report("detected", repr(mp.Hardware.detect()))
    report("one a process", repr(mp.Hardware.measure(jax.devices()[::4])))
