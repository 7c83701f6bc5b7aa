"""`IOBinding`: where a run's inputs come from and its outputs go."""

from collections.abc import Sequence
from typing import Any

from lahar.graphs.errors import InputError
from lahar.graphs.ir.dtypes import Array
from lahar.ort._values import OrtValue, at_address


class IOBinding:
    """An output that has no buffer of the caller's stays on the device until its `numpy` is asked for."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | str] = {}
        """The value to write into, or the device type of a new one."""
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = OrtValue(at_address(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = device_type
        elif element_type is None or shape is None:
            raise InputError(f"the buffer for output {name!r} needs its element_type and its shape")
        else:
            self._outputs[name] = OrtValue(at_address(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not isinstance(ortvalue, OrtValue):
            raise InputError(f"output {name!r} must be bound to an OrtValue, but this is a {type(ortvalue).__name__}")
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if self._results is None:
            raise InputError("there are no outputs until run_with_iobinding has run")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.numpy().copy() if x.is_tensor() else x._contents for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """Lahar orders its own copies."""

    def synchronize_outputs(self) -> None:
        """A run returns only when its outputs are complete."""
