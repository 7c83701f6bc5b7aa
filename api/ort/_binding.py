"""`IOBinding`: where a run's inputs come from and its outputs go."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from lahar._runner import Runner
from lahar.graphs.ir.dtypes import Array
from lahar.graphs.ir.layers import TensorType, container_of
from lahar.ort._devices import OrtDevice, device_name
from lahar.ort._errors import InputRuntimeError, InputTypeError, InputValueError
from lahar.ort._layout import at_address
from lahar.ort._values import OrtValue
from lahar.scheduler.memory.tensors import Tensor
from lahar.scheduler.runtime.feeds import Outputs


class Binding:
    """What `IOBinding` and `SessionIOBinding` share. They differ only in how they are told a device.

    An output that is bound to no memory gets a value from the first run, which stays on the device until it is read.
    As in onnxruntime, later runs write into that same value, until the output is bound again or changes its shape.
    """

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._allocates: dict[str, bool] = {}
        """For each output, whether runs make its value. If not, the caller gave one."""

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not isinstance(ortvalue, OrtValue):
            raise InputTypeError(f"output {name!r} must be bound to an OrtValue of lahar.ort, not a {type(ortvalue)}")
        self._outputs[name], self._allocates[name] = ortvalue, not ortvalue.is_tensor()

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs in the order of binding. Before a run, one that is bound to no memory has no value."""
        return list(self._outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(x._contents) if x.is_tensor() else deepcopy(x._contents) for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._allocates.clear()

    def synchronize_inputs(self) -> None:
        """Lahar orders its own copies."""

    def synchronize_outputs(self) -> None:
        """A run returns only when its outputs are complete."""

    def _bind_output(
        self, name: str, device: str, element_type: Any, shape: Sequence[int] | None, address: int | None
    ) -> None:
        if address is None:
            self.bind_ortvalue_output(name, OrtValue(None, device))
        elif element_type is None or shape is None:
            raise InputValueError(f"the buffer for output {name!r} needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(at_address(device, element_type, shape, address)))

    def _placement(self, runner: Runner, types: Mapping[str, TensorType]) -> tuple[list[str], dict[str, Tensor]]:
        """Returns a run's `keep` and `into`, for the outputs that need not reach the host."""
        on_device = {name: x for name, x in self._outputs.items() if not (x._has_address or container_of(types[name]))}
        into = {n: x._feed(runner) for n, x in on_device.items() if not self._allocates[n] and x.device_name() != "cpu"}
        return [name for name in on_device if name not in into], into

    def _deliver(self, results: Outputs, runner: Runner) -> None:
        """Puts each result in its bound value. If one of the caller's does not fit, it changes none."""
        for name, result in results.items():
            if not (self._allocates[name] or (value := self._outputs[name])._fits(result)):
                raise InputRuntimeError(
                    f"output {name!r} is {getattr(result, 'dtype', 'no tensor')} {getattr(result, 'shape', '')}, "
                    f"so it cannot be written into {value._tensor.dtype} {value._tensor.shape}"
                )
        for name, result in results.items():
            if (value := self._outputs[name])._fits(result):
                value._write(result, runner)
            else:
                self._outputs[name] = OrtValue(result, value.device_name(), runner)


class IOBinding(Binding):
    """Get one from `session.io_binding()`."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = OrtValue(at_address(device_name(device_type), element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._bind_output(name, device_name(device_type), element_type, shape, buffer_ptr)


class SessionIOBinding(Binding):
    """onnxruntime's native binding, which takes an OrtDevice in place of a device's type and id."""

    def bind_input(
        self,
        name: str,
        source: Array | OrtDevice,
        element_type: Any = None,
        shape: Sequence[int] = (),
        address: int = 0,
    ) -> None:
        """`source` is an array, or else the device of the buffer that the other arguments describe."""
        contents = source if element_type is None else at_address(device_name(source), element_type, shape, address)
        self._inputs[name] = OrtValue(contents)

    def bind_output(
        self,
        name: str,
        device: OrtDevice,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        address: int | None = None,
    ) -> None:
        self._bind_output(name, device_name(device), element_type, shape, address)
