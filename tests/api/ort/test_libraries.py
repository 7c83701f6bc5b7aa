"""Libraries that import onnxruntime themselves, with Lahar installed in its place."""

import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import lahar
import lahar.ort
from tests.answers import assert_close, from_hub, printed_by

pytestmark = pytest.mark.no_device


def through_both(script, *arguments):
    """What a script prints as JSON with Lahar in onnxruntime's place, and with onnxruntime."""
    start = "import json, sys\nif sys.argv.pop() == 'lahar':\n    import lahar.ort; lahar.ort.install()\n"
    return [json.loads(printed_by(start + textwrap.dedent(script), *arguments, name)) for name in ("lahar", "theirs")]


def test_libraries_find_an_installed_package():
    script = """
        import importlib.metadata, importlib.util, onnxruntime
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        assert importlib.util.find_spec("onnxruntime") and InferenceSession is onnxruntime.InferenceSession
        print(json.dumps([importlib.metadata.version("onnxruntime"), onnxruntime.__version__, onnxruntime.__name__]))
    """
    ours, theirs = through_both(script)
    assert (ours, theirs[2]) == ([lahar.ort.__version__] * 2 + ["lahar.ort"], "onnxruntime")


def test_magika_tells_files_apart_as_it_does_through_onnxruntime():
    script = """
        from magika import Magika
        found = Magika().identify_paths(sys.argv[1:])
        print(json.dumps([[x.output.label for x in found], [x.score for x in found]]))
    """
    ours, theirs = through_both(script, "README.md", "docs/profile.png", "api/_runner.py")
    assert ours[0] == theirs[0] == ["markdown", "png", "python"]
    assert_close(np.array(ours[1]), np.array(theirs[1]), 1e-4)


def test_fastembed_embeds_as_it_does_through_onnxruntime():
    files = ["onnx/model.onnx", "config.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"]
    *_, last = (Path(from_hub("Xenova/all-MiniLM-L6-v2", file)) for file in files)
    script = """
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        name = "Xenova/all-MiniLM-L6-v2"
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
        model = TextEmbedding(name, specific_model_path=sys.argv[1])
        print(json.dumps([x.tolist() for x in model.embed(["Mud flows down the valley.", "How do I pay?"])]))
    """
    ours, theirs = through_both(script, last.parent)
    assert np.shape(ours) == (2, 384)
    assert_close(np.array(ours), np.array(theirs), 1e-4)


def test_submodules_are_the_same_under_both_names():
    script = """
        import importlib, lahar.ort
        lahar.ort.install()
        from onnxruntime import SparseTensor
        from onnxruntime.capi._pybind_state import Fail, OrtDevice, get_available_providers
        for name in sys.argv[1:]:
            print(importlib.import_module(f"onnxruntime.{name}") is importlib.import_module(f"lahar.ort.{name}"))
    """
    names = "capi._pybind_state", "capi.onnxruntime_inference_collection", "transformers.io_binding_helper"
    assert printed_by("import sys\n" + textwrap.dedent(script), *names).split() == ["True"] * 3


@pytest.mark.slow
def test_rapidocr_reads_a_page_as_it_does_through_onnxruntime(tmp_path):
    lines = ["Mud flows down the valley", "Invoice 2048 is overdue", "Quartz and basalt"]
    page = Image.new("RGB", (416, 160), "white")
    ImageDraw.Draw(page).text((16, 12), "\n".join(lines), "black", ImageFont.load_default(28), spacing=18)
    page.save(tmp_path / "page.png")
    script = """
        import json, sys
        if sys.argv[2] == "lahar.ort":
            import lahar.ort
            lahar.ort.install()
        from rapidocr_onnxruntime import RapidOCR
        found, _ = (ocr := RapidOCR(det_limit_side_len=160))(sys.argv[1])
        assert type(ocr.text_rec.session.session).__module__.startswith(sys.argv[2])
        print(json.dumps([text for _, text, _ in found]))
    """
    ours, theirs = (json.loads(printed_by(script, tmp_path / "page.png", x)) for x in ("lahar.ort", "onnxruntime"))
    assert ours == theirs
    assert [text.replace(" ", "") for text in ours] == [line.replace(" ", "") for line in lines]
