"""ONNX Runtime as an engine for race.py, for inference of modules. Needs `onnx` and `onnxruntime`."""

import io
import types

import onnxruntime
import torch


class Exported(torch.nn.Module):
    """A module whose tensor keywords are positional, and whose first result alone is kept."""

    def __init__(self, model, names, constants):
        super().__init__()
        self.model, self.names, self.constants = model, names, constants

    def forward(self, *tensors):
        if not self.names:
            return self.model(*tensors)
        result = self.model(**dict(zip(self.names, tensors)), **self.constants)
        self.result_name = next(iter(result))
        return result[0]


def open_session(module, feeds):
    """Integer inputs are tokens, whose number varies from call to call."""
    file = io.BytesIO()
    varying = {name: {1: f"{name}_length"} for name, tensor in feeds.items() if not tensor.is_floating_point()}
    torch.onnx.export(module, (*feeds.values(),), file, input_names=[*feeds], dynamic_axes=varying, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise go on spinning through the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file.getvalue(), options)


def compile(model):
    module = session = None

    def run(*args, **kwargs):
        nonlocal module, session
        named = {name: value for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
        feeds = named or {f"x{position}": tensor for position, tensor in enumerate(args)}
        if session is None:
            module = Exported(model, [*named], {name: kwargs[name] for name in kwargs.keys() - named}).eval()
            session = open_session(module, feeds)
        result = torch.from_numpy(session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})[0])
        return types.SimpleNamespace(**{module.result_name: result}) if named else result

    return run
