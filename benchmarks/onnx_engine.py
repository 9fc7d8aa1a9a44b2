"""ONNX Runtime as an engine for race.py, for modules that take and give one tensor. Needs `onnx` and `onnxruntime`."""

import functools
import io

import onnxruntime
import torch


def compile(model):
    @functools.cache
    def session(shape):
        file = io.BytesIO()
        torch.onnx.export(model, (torch.zeros(shape),), file, input_names=["x"], dynamo=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise go on spinning through eager's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return onnxruntime.InferenceSession(file.getvalue(), options)

    return lambda x: torch.from_numpy(session(x.shape).run(None, {"x": x.numpy()})[0])
