import shutil

import pytest

import lahar
from lahar.shaders.spirv.assembler import Module
from tests.graphs.samples import scaling


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="there is no spirv-val, so no test's kernels are checked")
def test_spirv_val_sees_each_kernel_that_a_test_builds(cache, monkeypatch):
    monkeypatch.setattr(
        Module.assemble, "unchecked", lambda *given, right=Module.assemble.unchecked: right(*given)[:-4]
    )
    with lahar.Runner(scaling(), "vulkan") as runner, pytest.raises(AssertionError, match="OpFunctionEnd"):
        runner.plan({"x": (1, 4)})
