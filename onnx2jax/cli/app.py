"""The commands and their options. Nothing here may import JAX or onnx, so that `--help` is quick."""

import functools
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from onnx2jax.cli import options
from onnx2jax.cli.terminal import Report, deliver
from onnx2jax.errors import InvalidInput

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_INPUT_HELP = (
    "FILE, NAME=FILE or NAME=VALUE. A file is .npy, .npz, .pb, .json, .csv, a picture, a sound or a folder "
    "such as test_data_set_0. A value is JSON, such as [1,2]."
)
_OUTPUT_HELP = "An .npz file for the outputs, or {} for the only one."
ModelFile = Annotated[
    Path, Argument(help="An .onnx file, or one on Hugging Face: hf://owner/repository/path.")
]
Inputs = Annotated[list[str] | None, Argument(metavar="INPUT", help=_INPUT_HELP)]
MoreInputs = Annotated[list[str] | None, Option("--input", "-i", metavar="INPUT", help="One of the inputs.")]
Pixels = Annotated[
    Literal["0..1", "0..255", "-1..1", "imagenet"] | None,
    Option(help="How a picture's values are scaled for a float input. By default, 0..1."),
]
DecimalMark = Annotated[
    Literal["point", "comma"] | None, Option(help="A table's decimal mark, if its numbers do not show it.")
]
Tensors = Annotated[
    list[str] | None, Option("--tensor", metavar="NAME", help="A tensor to give in place of the outputs.")
]
Dims = Annotated[
    list[str] | None, Option("--dim", metavar="NAME=N", help="The size of a symbolic dimension.")
]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="INPUT=N,N,...", help="The shape of a generated input.")
]
Axis = Annotated[
    list[str] | None,
    Option(
        "--axis", metavar="AXIS", help="The time axis: a dimension's name, or INPUT=INDEX for each input."
    ),
]
Size = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Input frames per step. By default, a size that fits the model."),
]
MaxContext = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The most frames that the input may have, if the model needs a limit."),
]
Precision = Annotated[Literal["float32", "tf32", "bfloat16"], Option(help="How matrices are multiplied.")]
Seed = Annotated[
    int, Option(min=0, max=2**31 - 1, metavar="N", help="For random operators and generated inputs.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _command(work: Callable[..., Report]) -> Callable[..., None]:
    """Registers a command that returns its report. Its `model` and `as_json` are read here."""

    def report(given: dict[str, object]) -> Report:
        from onnx2jax.cli.cache import use_cache
        from onnx2jax.files import local_path
        from onnx2jax.kernels.native.library import SWITCH, chosen_library

        use_cache()
        if SWITCH in os.environ:  # a bad choice would otherwise be blamed on the first node that asks
            chosen_library()
        return work(**given | {"model": local_path(Path(str(given["model"])))})

    @functools.wraps(work)
    def command(**given: object) -> None:
        deliver(lambda: report(given), bool(given["as_json"]))

    return app.command()(command)


def _print_version(wanted: bool) -> None:
    def report() -> Report:
        from onnx2jax.kernels.native.library import kernels_in_use

        return Report({}, [f"onnx2jax {version('onnx2jax')}", f"CPU kernels: {kernels_in_use()}"])

    if wanted:
        deliver(report, as_json=False)


@app.callback()
def onnx2jax(
    _: Annotated[
        bool,
        Option("--version", callback=_print_version, help="Print the version, and which kernels are in use."),
    ] = False,
) -> None:
    """Run ONNX models with JAX.

    \b
    Examples:
      onnx2jax inspect model.onnx
      onnx2jax run model.onnx x.npy -o y.npz
      onnx2jax verify model.onnx

    Exit codes: 0 fine, 1 a mismatch or a refused model, 2 a mistake in the command or its inputs.
    """


@_command
def inspect(
    model: ModelFile,
    nodes: Annotated[
        str | None, Option(metavar="PATTERN", help="List the nodes whose name or module matches this glob.")
    ] = None,
    axis: Axis = None,
    size: Size = None,
    dim: Dims = None,
    max_context: MaxContext = None,
    as_json: Json = False,
) -> Report:
    """Describe a model, and say if it can run.

    Lists its inputs, outputs, weights and operators, what is unsupported and what must be static.
    With --axis, also whether it streams and at what delay.

    \b
    Examples:
      onnx2jax inspect model.onnx
      onnx2jax inspect model.onnx --nodes '*.attention.*'
      onnx2jax inspect model.onnx --axis T --size 160
    """
    from onnx2jax.cli.describe import describe_model, describe_nodes
    from onnx2jax.cli.pulsing import Pulsing

    pulsing = Pulsing(axis or [], size, options.size("--dim", dim), max_context)
    return describe_model(model, pulsing) if nodes is None else describe_nodes(model, nodes, pulsing)


@_command
def run(
    model: ModelFile,
    inputs: Inputs = None,
    more: MoreInputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP.format(".npy"))
    ] = None,
    tensor: Tensors = None,
    pixels: Pixels = None,
    decimal: DecimalMark = None,
    precision: Precision = "float32",
    check: Annotated[
        bool, Option("--check", help="Stop at an index out of range or a division by 0.")
    ] = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> Report:
    """Run a model on inputs from files.

    \b
    Examples:
      onnx2jax run model.onnx x.npy -o y.npz
      onnx2jax run model.onnx inputs.npz -o outputs.npz
      onnx2jax run resnet.onnx cat.jpg --pixels imagenet
      onnx2jax run forest.onnx table.csv
      onnx2jax run vad.onnx input=frame.npy state=state.npy sr=16000
    """
    from onnx2jax.cli.run import run_model

    given = options.Given([*(inputs or []), *(more or [])], pixels, decimal)
    return run_model(model, given, output, seed, outputs=tensor or None, precision=precision, check=check)


@_command
def verify(
    model: ModelFile,
    inputs: Inputs = None,
    more: MoreInputs = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="SHARE", help="The error allowed, as a share of each output's peak.")
    ] = 1e-3,
    dim: Dims = None,
    shape: Shapes = None,
    pixels: Pixels = None,
    decimal: DecimalMark = None,
    precision: Precision = "float32",
    seed: Seed = 0,
    as_json: Json = False,
) -> Report:
    """Compare the outputs with ONNX Runtime's.

    Inputs that are not given are generated. On a mismatch it names the first node that differs.
    With a folder of ONNX test data, it compares with the outputs stored there too.

    \b
    Examples:
      onnx2jax verify model.onnx
      onnx2jax verify model.onnx --dim batch=4 --tolerance 1e-4
      onnx2jax verify model.onnx inputs.npz
      onnx2jax verify model.onnx test_data_set_0
    """
    from onnx2jax.cli.samples import InputMaker
    from onnx2jax.cli.verify import verify_model

    maker = InputMaker(options.Given([*(inputs or []), *(more or [])], pixels, decimal), dim, shape, seed)
    return verify_model(model, maker, tolerance, precision)


@_command
def bench(
    model: ModelFile,
    inputs: Inputs = None,
    more: MoreInputs = None,
    runs: Annotated[
        int | None, Option(min=1, metavar="N", help="Timed runs. By default, about two seconds' worth.")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Also list the costliest nodes and operators.")
    ] = False,
    dim: Dims = None,
    shape: Shapes = None,
    pixels: Pixels = None,
    decimal: DecimalMark = None,
    precision: Precision = "float32",
    seed: Seed = 0,
    as_json: Json = False,
) -> Report:
    """Time compiling and running a model.

    ONNX Runtime is timed beside it, if it is installed. Inputs that are not given are generated.

    \b
    Examples:
      onnx2jax bench model.onnx
      onnx2jax bench model.onnx --dim batch=16 --precision bfloat16
      onnx2jax bench model.onnx --profile
    """
    from onnx2jax.cli.bench import bench_model
    from onnx2jax.cli.samples import InputMaker

    maker = InputMaker(options.Given([*(inputs or []), *(more or [])], pixels, decimal), dim, shape, seed)
    return bench_model(model, maker, runs, precision, profile)


@_command
def stream(
    model: ModelFile,
    inputs: Inputs = None,
    more: MoreInputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP.format(".npy or .wav"))
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="STEP.onnx", help="Write one step as an ONNX file, and run nothing.")
    ] = None,
    axis: Axis = None,
    size: Size = None,
    dim: Dims = None,
    max_context: MaxContext = None,
    tensor: Tensors = None,
    rate: Annotated[
        int | None, Option(min=1, max=2**31 - 1, metavar="HZ", help="The sample rate of a .wav output.")
    ] = None,
    pixels: Pixels = None,
    decimal: DecimalMark = None,
    precision: Precision = "float32",
    as_json: Json = False,
) -> Report:
    """Run a model over a long file, chunk by chunk, or save its step.

    Memory does not grow with the file, and the result is that of running the model on all of it.

    \b
    Examples:
      onnx2jax stream denoiser.onnx noisy.wav -o clean.wav
      onnx2jax stream encoder.onnx mel.npy --axis T --size 8 -o features.npy
      onnx2jax stream encoder.onnx --axis T --size 8 --save step.onnx
    """
    from onnx2jax.cli.pulsing import Pulsing
    from onnx2jax.cli.stream import save_step, stream_model

    pulsing = Pulsing(axis or [], size, options.size("--dim", dim), max_context)
    given = options.Given([*(inputs or []), *(more or [])], pixels, decimal)
    if save is not None and not (given.entries or output or rate):
        return save_step(model, save, pulsing, outputs=tensor or None, precision=precision)
    if save is not None or output is None:
        raise InvalidInput("give either inputs and --output, to run the stream, or --save without them")
    return stream_model(model, given, output, pulsing, rate, tensor or None, precision)
