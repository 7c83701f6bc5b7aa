"""Writes ONNX models without a framework."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Draft:
    """`draft.Relu(x)` adds a node and gives the name of its result. Arrays become initializers."""

    def __init__(self, opset=17):
        self.opset, self.nodes, self.inputs, self.weights = opset, [], [], []

    def input(self, name, dtype, shape):
        self.inputs.append(_declared(name, dtype, shape))
        return name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}_{len(self.nodes)}" + f"_{number}" * bool(number) for number in range(outputs)]
            self.nodes.append(helper.make_node(op, [self._name(x) for x in inputs], names, names[0], **attributes))
            return names[0] if outputs == 1 else names

        return add

    def model(self, **outputs):
        """An output is the name of a value, or that with its type and shape."""
        nodes, declared = list(self.nodes), []
        for name, output in outputs.items():
            value, *kind = [output] if isinstance(output, str) else output
            nodes.append(helper.make_node("Identity", [value], [name], f"output_{name}"))
            declared.append(_declared(name, *kind) if kind else onnx.ValueInfoProto(name=name))
        graph = helper.make_graph(nodes, "draft", self.inputs, declared, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.float32(operand) if isinstance(operand, float) else operand
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
