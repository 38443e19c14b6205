"""On the Arm side: runs each NAME.tflite on ACL alone, from NAME.in.npz to NAME.out.npz.

A file that Arm NN refuses, or crashes on, has only NAME.log. A crash ends a fork, since Python starts slowly here.
"""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
import pyarmnn

_WARNINGS = 3


def run(runtime, path):
    parser, feed = pyarmnn.ITfLiteParser(), dict(np.load(path.with_suffix(".in.npz")))
    parsed = parser.CreateNetworkFromBinaryFile(str(path))
    on_acl = pyarmnn.Optimize(
        parsed, [pyarmnn.BackendId("CpuAcc")], runtime.GetDeviceSpec(), pyarmnn.OptimizerOptions()
    )
    network, names = runtime.LoadNetwork(on_acl[0])[0], parser.GetSubgraphOutputTensorNames(0)
    inputs = pyarmnn.make_input_tensors([parser.GetNetworkInputBindingInfo(0, key) for key in feed], [*feed.values()])
    outputs = pyarmnn.make_output_tensors([parser.GetNetworkOutputBindingInfo(0, name) for name in names])
    runtime.EnqueueWorkload(network, inputs, outputs)
    np.savez(
        path.with_suffix(".out.npz"), **dict(zip(names, pyarmnn.workload_tensors_to_ndarray(outputs), strict=True))
    )


def run_from(runtime, paths):
    """Until one crashes."""
    for path in paths:
        with path.with_suffix(".log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                run(runtime, path)
            except (RuntimeError, ValueError) as error:
                print(error, file=log)


# Only the log says why a layer is refused, and PyArmNN has no switch for it.
ctypes.CDLL("libarmnn.so.33")._ZN5armnn16ConfigureLoggingEbbNS_11LogSeverityE(True, False, _WARNINGS)
settings = pyarmnn.CreationOptions()
settings.m_DynamicBackendsPath = os.environ["ARMNN_BACKENDS"]
runtime = pyarmnn.IRuntime(settings)
while pending := [path for path in map(Path, sys.argv[1:]) if not path.with_suffix(".log").exists()]:
    if not os.fork():
        run_from(runtime, pending)
        os._exit(0)
    os.wait()
