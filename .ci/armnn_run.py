"""On the Arm side: runs each NAME.tflite on ACL alone, from NAME.in.npz to NAME.out.npz."""

import os
import sys
from pathlib import Path

import numpy as np
import pyarmnn

settings = pyarmnn.CreationOptions()
settings.m_DynamicBackendsPath = os.environ["ARMNN_BACKENDS"]
runtime = pyarmnn.IRuntime(settings)
for path in map(Path, sys.argv[1:]):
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
