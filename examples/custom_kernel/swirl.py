"""Puts a GLSL compute shader between two of Lahar's own layers. It needs `glslangValidator`, to compile the shader."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import lahar

with tempfile.TemporaryDirectory() as folder:
    source, compiled = Path(__file__).with_name("swirl.comp"), Path(folder, "swirl.spv")
    subprocess.run(["glslangValidator", "--quiet", "-V", source, "-o", compiled], check=True)
    spirv = compiled.read_bytes()

b = lahar.GraphBuilder()
points = b.Tanh(b.input("points", "float32", ("count", 2)))
(turned,) = b.kernel(
    spirv,
    inputs=[points],
    outputs=[("float32", points.shape)],
    groups=lambda shape: [(shape[0] + 63) // 64],
    constants=["count", 1.5],
)

with lahar.Runner(b.build({"turned": 10 * turned}), "vulkan") as runner:
    for count in (3, 1000):
        given = np.random.default_rng(0).standard_normal((count, 2), np.float32)
        z = np.tanh(given).view(np.complex64)
        expected = 10 * (z * np.exp(1.5j * abs(z))).view(np.float32)
        error = abs(runner.run({"points": given})["turned"] - expected).max()
        print(f"{count} points, within {error:.1e} of NumPy")
