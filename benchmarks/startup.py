"""From launching a process to its first right answer, beside peers that take turns with it.

`python -m benchmarks.startup [SECTION…] [--rounds N]` runs some of the sections, and so does `./dev bench startup
--only SECTION`. Every process gets temporary caches, Lahar's and the driver's. A *first* process finds them empty.
"""

import argparse
import compileall
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

import lahar
from benchmarks import models, peers, smollm2
from benchmarks import startup_programs as programs
from benchmarks.conversations import Native
from benchmarks.decoding import PROMPT
from benchmarks.timing import TOOLS, Unavailable, check, in_turns, report

RELEASE = "cc2113b"
"""The commit that a first process is compared with."""

TITLES = {
    "minilm": "MiniLM",
    "piper": "Piper",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "smollm2": "the 4-bit SmolLM2 with a state",
}
REPLY_TOKENS, NEIGHBOURS = 2000, 16
"""A token's time is compared with that of so many neighbours on each side."""

CACHES = ("LAHAR_CACHE", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR")


def measure(device, only="", rounds=None):
    if not (sections := [section for name, section in SECTIONS.items() if only in name]):
        raise Unavailable(f"it has no section {only!r}. Its sections are {', '.join(SECTIONS)}.")
    write_bytecode(Path(lahar.__file__).parent)
    for section in sections:
        section(device, **{"rounds": rounds} if rounds else {})


# The sections


def commands(device, rounds=11):
    def command(*words, prints=""):
        if prints not in python(*words, caches=caches):
            raise SystemExit(f"{' '.join(words)} does not print {prints!r}")

    with trying("a process that only imports or lists, from its launch to its end") as caches:
        contenders = {
            "import numpy": partial(command, "-c", "import numpy"),
            "import lahar": partial(command, "-c", "import lahar"),
            "lahar --help": partial(command, "-m", "lahar", "--help", prints="devices"),
            "lahar devices": partial(command, "-m", "lahar", "devices", prints=lahar.devices()[0]["kind"]),
        }
        times = in_turns(contenders, rounds)
        report("import numpy", numpy := times["import numpy"], unit=" s")
        for name, allowed in {"import lahar": 0.1, "lahar --help": 0.1, "lahar devices": 0.3}.items():
            report(f"{name}, within {allowed} s of that", times[name], at_most=round(numpy + allowed, 3), unit=" s")
        report("lahar devices, within 0.3 s in all", times["lahar devices"], at_most=0.3, unit=" s")


def second_process(device, rounds=7):
    for name in "minilm", "resnet50", "smollm2":
        with trying(f"a second process: {TITLES[name]}") as folder:
            case = Case.of(name, folder, device)
            ours = partial(case.answer, programs.on_lahar, case.path, device)
            ours(caches=folder / "filled")
            shutil.copytree(folder / "filled", folder / "second")
            # By default onnxruntime rounds a 4-bit model's activations to 8 bits.
            theirs = partial(case.answer, programs.on_onnxruntime, case.path, tolerance=0.2 if case.decodes else 1e-3)
            race(partial(ours, caches=folder / "second"), "onnxruntime", theirs, rounds, at_most=1)
            if case.decodes:
                other, times = Case.of(name, folder, device, prompt=3 * PROMPT), []
                for number in range(min(rounds, 3)):
                    caches = shutil.copytree(folder / "filled", folder / str(number))
                    times.append(other.answer(programs.on_lahar, other.path, device, caches=caches)["seconds"])
                report("Lahar, with a prompt of another length than the first's", statistics.median(times), unit=" s")


def second_process_of_torch(device, rounds=3):
    for name in "minilm", "resnet50":
        with trying(f"a second process through torch.compile: {TITLES[name]}") as folder:
            from benchmarks import torch_compile

            given = torch_compile.inputs(name)
            expected = torch_compile.pretrained(name)(**given)[0].detach().numpy()
            case = Case(None, {key: x.numpy() for key, x in given.items()}, expected)
            ours = partial(case.answer, programs.through_torch, *torch_compile.MODELS[name], device, caches=folder)
            _, *results = (ours() for _ in range(1 + rounds))
            whole, compiling, part = np.array([(x["seconds"], x["compiling"], x["in_lahar"]) for x in results]).T
            report("the whole process", np.median(whole), unit=" s")
            report("from torch.compile to the answer", np.median(compiling), unit=" s")
            report("Lahar's part", np.median(part), unit=" s")
            report("Lahar's part, over the whole process", np.median(part / whole), at_most=0.25)
            report("Lahar's part, over the time from torch.compile", np.median(part / compiling))


def first_process(device, rounds=3):
    @cache
    def converted():
        return peers.ncnn_files(onnx.load(case.path), case.feeds, folder)

    def on_ncnn():
        return case.answer(programs.on_ncnn, *converted())

    def on_lahar(package=None):
        return case.answer(programs.on_lahar, case.path, device, package=package)

    for name in "resnet18", "minilm", "piper", "smollm2":
        with trying(f"a first process: {TITLES[name]}") as folder:
            case = Case.of(name, folder, device)
            peer = ("ncnn Vulkan", on_ncnn) if name == "resnet18" else (RELEASE, lambda: on_lahar(release()))
            race(on_lahar, *peer, rounds, at_most=0.5)


def pauses(device, rounds=1):
    """One reply already has 2,000 samples, and takes about a minute."""
    with trying(f"the pauses in a reply of {REPLY_TOKENS:,} tokens: {TITLES['smollm2']}") as folder:
        case = Case.of("smollm2", folder, device)
        for process in "first", "second":
            replies = [checked_reply(case, device, folder / str(number)) for number in range(rounds)]
            ratios = [over_neighbours(seconds[1:]) for seconds in replies]
            longest = sorted(ratios, key=np.max)[rounds // 2]
            print(f"  in a {process} process")
            report("a token", np.median(replies) * 1e3, unit=" ms")
            report("token 1, which has a program of its own", np.median([x[0] for x in replies]) * 1e3, unit=" ms")
            report(f"the longest, token {longest.argmax() + 2:,}, over its neighbours", longest.max(), at_most=3)


SECTIONS = {
    "commands": commands,
    "second": second_process,
    "torch": second_process_of_torch,
    "first": first_process,
    "pauses": pauses,
}


@contextmanager
def trying(title):
    """Gives a temporary folder, and says so if what is measured in it has to be left out."""
    print(title, flush=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    except (ModuleNotFoundError, Unavailable) as reason:
        print(f"  left out: {reason}")


def race(ours, peer, theirs, rounds, at_most):
    """A peer that fails is left out, and Lahar is still timed."""
    times = {"Lahar": [], peer: []}
    for _ in range(rounds):
        times["Lahar"].append(ours()["seconds"])
        if peer in times:
            try:
                times[peer].append(theirs()["seconds"])
            except Unavailable as reason:
                print(f"  {peer} is left out: {reason}")
                del times[peer]
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        report(name, median, unit=" s")
    if peer in medians:
        report(f"Lahar's time over {peer}'s", medians["Lahar"] / medians[peer], at_most=at_most)


def checked_reply(case, device, caches):
    """Returns each token's seconds, once onnxruntime has come to the same last logits from the same tokens."""
    result = launch(programs.reply, case.feeds, case.path, device, REPLY_TOKENS, caches=caches)
    native, tokens = Native(case.path, exact=True), [*PROMPT, *result["tokens"].tolist()]
    for start in range(0, len(tokens), 256):
        expected = native.run(tokens[start : start + 256])[0, -1]
    check("the reply's last token", result["answer"], expected, case.tolerance)
    return result["token_seconds"]


def over_neighbours(seconds):
    """Each time over the median of those around it."""
    around = [np.r_[seconds[max(i - NEIGHBOURS, 0) : i], seconds[i + 1 :][:NEIGHBOURS]] for i in range(len(seconds))]
    return seconds / [np.median(each) for each in around]


# Processes


@dataclass(frozen=True)
class Case:
    """A model, its feeds, and the first output that they should give."""

    path: Path | None
    feeds: dict
    expected: np.ndarray
    tolerance: float = 1e-3

    @classmethod
    def of(cls, name, folder, device, prompt=PROMPT):
        if name == "smollm2":
            feeds = smollm2.first_feeds(lahar.load(path := smollm2.exported("int4")).inputs, prompt)
            return cls(path, feeds, Native(path, exact=True).run(prompt), smollm2.int4_tolerance(device, cls.tolerance))
        if not models.source_of(name):
            if name == "piper":
                raise Unavailable("its file cannot be had")
            print("  with random weights")
        onnx.save(models.model(name), path := folder / f"{name}.onnx")
        return cls(path, feeds := models.feeds(name), peers.cpu_session(path).run(None, feeds)[0])

    @property
    def decodes(self):
        return any(name.startswith("past") for name in self.feeds)

    def answer(self, program, *arguments, tolerance=None, **options):
        """As `launch`, but it also checks the answer."""
        result = launch(program, self.feeds, *arguments, **options)
        check(f"the answer of {program.__name__}", result["answer"], self.expected, tolerance or self.tolerance)
        return result


def launch(program, feeds, *arguments, caches=None, package=None):
    """Returns what one of `programs` returns in a new process, and the `seconds` from its launch to its answer.

    With no folder of `caches`, it is a first process. `package` is a folder that holds another version of Lahar.
    """
    with tempfile.TemporaryDirectory() as name:
        np.savez(given := Path(name, "feeds.npz"), **feeds)
        words = "-m", programs.__name__, program.__name__, Path(name, "result.npz"), given, *arguments
        start = time.time()
        python(*words, caches=caches or Path(name), package=package)
        with np.load(Path(name, "result.npz")) as saved:
            result = dict(saved)
    if package and not Path(str(result["package"])).is_relative_to(package):
        raise Unavailable(f"Python imported {result['package']} in its place")
    return result | {"seconds": float(result["answered"]) - start}


def python(*words, caches, package=None):
    """Returns what the process prints. It may write bytecode, and may not spend time asking the hub for news."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "HF_HUB_OFFLINE": "1"}
    for name in CACHES:
        (caches / name).mkdir(parents=True, exist_ok=True)
        environment[name] = str(caches / name)
    if package:
        environment["PYTHONPATH"] = str(package)
    command = [sys.executable, *map(str, words)]
    process = subprocess.run(command, cwd=TOOLS.parent, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise Unavailable((process.stderr.strip().splitlines() or [f"exit status {process.returncode}"])[-1][:200])
    return process.stdout


def release():
    """Returns a folder that holds `RELEASE` as the package `lahar`. It is taken from git the first time."""
    if not (folder := TOOLS / RELEASE).exists():
        command = ["git", "archive", RELEASE, "api", "graphs", "scheduler", "shaders", "workers"]
        git = shutil.which("git") and subprocess.run(command, cwd=TOOLS.parent, capture_output=True)
        if not git or git.returncode:
            raise Unavailable("git cannot find it in this clone")
        TOOLS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch, tarfile.open(fileobj=io.BytesIO(git.stdout)) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                path = Path(scratch, "tree/lahar", member.name.removeprefix("api/"))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
            Path(scratch, "tree").rename(folder)
    write_bytecode(folder)
    return folder


def write_bytecode(package):
    """pip compiles what it installs, but a checkout has only the bytecode of what has been imported."""
    for folder, _, _ in os.walk(package, followlinks=True):
        compileall.compile_dir(folder, maxlevels=0, quiet=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.startup")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, help="how many processes each figure is the median of")
    arguments = parser.parse_args()
    for section in arguments.sections or [""]:
        measure("vulkan", section, arguments.rounds)
