"""Simulated cameras share one engine and one memory budget. A frame that misses its deadline is dropped.

Each films a bright square that drifts through noise, and a small convolutional graph finds it.
"""

from dataclasses import dataclass

import numpy as np
import trio

import lahar

BUDGET, FRAMES, SQUARE = 6 << 20, 30, 9


@dataclass
class Camera:
    height: int
    width: int
    rate: int
    found: int = 0
    wrong: int = 0
    dropped: int = 0

    def frame(self, number):
        pixels = np.random.default_rng(number).uniform(0, 0.3, (1, 1, self.height, self.width)).astype(np.float32)
        top, left = 3 * number % (self.height - SQUARE), 7 * number % (self.width - SQUARE)
        pixels[..., top : top + SQUARE, left : left + SQUARE] = 1
        return pixels, (top, left)

    async def film(self, model):
        await model.run({"frame": self.frame(0)[0]})  # Compiling would miss the first deadlines.
        start = trio.current_time()
        for number in range(FRAMES):
            await trio.sleep_until(start + number / self.rate)
            pixels, truth = self.frame(number)
            with trio.move_on_at(start + (number + 1) / self.rate) as deadline:
                outputs = await model.run({"frame": pixels})
                right = (outputs["by_row"].argmax(), outputs["by_column"].argmax()) == truth
                self.found, self.wrong = self.found + right, self.wrong + (not right)
            self.dropped += deadline.cancelled_caught


def finder():
    b = lahar.GraphBuilder()
    frame = b.input("frame", "float32", (1, 1, "height", "width"))
    heat = b.Conv(b.Conv(frame, np.ones((1, 1, SQUARE, 1))), np.ones((1, 1, 1, SQUARE)))
    return b.build({"by_row": b.ReduceMax(heat, [3]), "by_column": b.ReduceMax(heat, [2])})


async def main():
    cameras = [Camera(480, 640, 10), Camera(480, 640, 15), Camera(240, 320, 30), Camera(120, 160, 30)]
    async with lahar.open_engine(memory_limit=BUDGET) as engine:
        model = await engine.load(finder())
        async with trio.open_nursery() as nursery:
            for camera in cameras:
                nursery.start_soon(camera.film, model)
        for c in cameras:
            print(f"{c.width}×{c.height} at {c.rate} Hz: {c.found} found, {c.wrong} wrong, {c.dropped} dropped")
        print(f"peak memory on {engine.device}: {engine.memory().peak:,} of {BUDGET:,} bytes")


if __name__ == "__main__":
    trio.run(main)
