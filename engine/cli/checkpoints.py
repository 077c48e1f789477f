"""The commands on checkpoints: `ls`, `inspect`, `verify`, `diff`, `convert` and `export`.

Each gets a report of plain data from `engine.checkpoint.tools`. `--json` prints that report as it is, and otherwise the
command puts it into words.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from .arguments import CHECKPOINT_HELP, AsJson, Force
from .output import as_pairs, as_text, print_json, print_table, say, stdout_kept_clean

if TYPE_CHECKING:
    from ..checkpoint.processor import CheckpointProcessor

commands = typer.Typer()

_ANY = f"Ours or another trainer's: {CHECKPOINT_HELP}"
_PROCESSOR_HELP = "The dotted path of the CheckpointProcessor that saved it, if not the default."
_SHORT = 20  # The rows of a table that are shown without --all.

Checkpoint = Annotated[str, typer.Argument(metavar="CKPT", help=_ANY)]
Processor = Annotated[str | None, typer.Option(metavar="CLASS", help=_PROCESSOR_HELP)]
Everything = Annotated[bool, typer.Option("--all", help=f"Show all rows of a table, not the first {_SHORT}.")]


class _Type(enum.Enum):
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"


@commands.command("ls")
def list_run(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or a URL.")], as_json: AsJson = False
) -> None:
    """List a run's checkpoints, and why each is kept, and then its goodput and its incidents."""
    from ..checkpoint.tools import inspection
    from ..reporting import goodput
    from ..reporting.incidents import LANDED, RECOVERED, read_incidents
    from ..storage.location import Location

    report = inspection.list_run(run)
    incidents = read_incidents(Location.parse(run))
    if as_json:
        more = {
            "goodput": goodput.goodput_of(report["time_use"]),
            "incidents": [each.model_dump() for each in incidents],
        }
        print_json(report | more)
        return
    rows = []
    for row in report["checkpoints"]:
        name = row["name"] + "".join(f" ({alias})" for alias in row["aliases"])
        kept = row["kept"] + ("" if row["resumable"] else "; weights only")
        rows.append([name, row["epoch"], row["iter"], decimal(row["size"]), kept, as_pairs(row["metrics"])])
    if rows:
        print_table([["name", "epochs", "iter", "size", "kept", "metrics"], *rows])
    elif not report["damaged"]:
        say(f"{report['run']} has no checkpoints. For another trainer's file, use engine inspect.")
    say(*report["damaged"])
    if report["time_use"]:
        say("", goodput.in_words(report["time_use"]))
    shown = [[each.time[:19], each.iter, each.kind, each] for each in incidents if each.kind not in (LANDED, RECOVERED)]
    if shown:
        say("")
        print_table([["time (UTC)", "iter", "incident", ""], *shown])


@commands.command()
def inspect(
    checkpoint: Checkpoint, as_json: AsJson = False, everything: Everything = False, processor: Processor = None
) -> None:
    """Show what a checkpoint holds, without loading its tensors."""
    from ..checkpoint.tools import inspection

    with stdout_kept_clean():
        report = inspection.inspect(checkpoint, _build_processor(processor))
    if as_json:
        print_json(report)
        return
    tensors, optimizers = report.get("tensors", {}), report.get("optimizers", {})
    # A fact that this checkpoint lacks is empty or false, and gets no row.
    facts = {
        "checkpoint": report["checkpoint"],
        "format": report["format"],
        "saved": "time" in report and f"{report['time'][:19]} UTC by version {report['engine_version']}",
        "holds": "weights and trainer state" if report["resumable"] else "weights only",
        "counters": as_pairs(report["counters"]),
        "metrics": as_pairs(report["metrics"]),
        "files": ", ".join(f"{file['name']} ({decimal(file['size'])})" for file in report["files"]),
        "optimizers": ", ".join(
            f"{name} ({each['type'] or 'type unknown'}, lr {' '.join(map(as_text, dict.fromkeys(each['lr'])))})"
            for name, each in optimizers.items()
        ),
        **{part: ", ".join(map(str, report.get(part, ()))) for part in ("schedulers", "scalers", "hooks", "objects")},
        "attributes": ", ".join(report.get("attributes", ())),
        "not stored": ", ".join(report.get("left_out_attributes", ())),
        "rng": report.get("rng_ranks") and f"of {report['rng_ranks']} rank(s)",
        "weights": report.get("moving_average") and "a moving average; the raw ones are in the trainer state",
        "left out": report.get("base") and f"{report['base']['tensors']} frozen tensors (trainable_only)",
        "tensors": tensors and f"{len(tensors)}, with {report['values']:,} values",
    }
    print_table([[name, value] for name, value in facts.items() if value])
    rows = [
        [key, each["dtype"], each["shape"], f"tied to {each['tied_to']}" if "tied_to" in each else ""]
        for key, each in tensors.items()
    ]
    print_table(rows, indent="  ", limit=None if everything else _SHORT)
    say(*report["notes"])


@commands.command()
def verify(
    target: Annotated[str, typer.Argument(metavar="RUN|CKPT", help="A run's folder, or one checkpoint.")],
    as_json: AsJson = False,
) -> None:
    """Check every checksum. The exit status is 1 if anything is damaged, or if there is no checkpoint."""
    from ..checkpoint.tools import inspection

    report = inspection.verify(target)
    if as_json:
        print_json(report)
    else:
        for each in report["checkpoints"]:
            details = [*each["problems"], *filter(None, [each.get("note")])]
            say(f"{'ok' if each['ok'] else 'DAMAGED':<8} {each['checkpoint']}", *(f"  {line}" for line in details))
    if not report["ok"]:
        raise typer.Exit(1)


@commands.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_ANY)],
    b: Annotated[str, typer.Argument(metavar="B", help="The checkpoint to compare it with.")],
    as_json: AsJson = False,
    everything: Everything = False,
    processor: Processor = None,
) -> None:
    """Show which tensors, settings and counters of two checkpoints differ."""
    from ..checkpoint.tools import inspection

    with stdout_kept_clean():
        report = inspection.diff(a, b, _build_processor(processor))
    if as_json:
        print_json(report)
        return
    say(f"A: {report['a']}", f"B: {report['b']}")
    for section in inspection.SECTIONS:
        say(f"{section}: {f'{len(report[section])} differ' if report[section] else 'the same'}")
        rows = [[key, _change(each)] for key, each in report[section].items()]
        print_table(rows, indent="  ", limit=None if everything else _SHORT)


@commands.command()
def convert(
    file: Annotated[str, typer.Argument(metavar="FILE", help=_ANY)],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The new checkpoint's prefix, or a folder for it.")],
    force: Force = False,
    as_json: AsJson = False,
    processor: Processor = None,
) -> None:
    """Rewrite another trainer's file, or a sharded checkpoint, as weights, trainer state and a manifest."""
    from ..checkpoint.tools.convert import convert

    with stdout_kept_clean():
        report = convert(file, out, force=force, processor=_build_processor(processor))
    if as_json:
        print_json(report)
    else:
        position = as_pairs(report["counters"]) or "it has no counters"
        holds = f"to resume from ({position})" if report["resumable"] else "with weights only"
        say(f"Wrote {report['checkpoint']}, {holds}.")


@commands.command()
def export(
    checkpoints: Annotated[list[str], typer.Argument(metavar="CKPT...", help=_ANY)],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The file to write, or a folder, which ends in /.")],
    raw: Annotated[bool, typer.Option("--raw", help="Take the trained weights, not EMAHook's average.")] = False,
    base: Annotated[
        str | None, typer.Option(metavar="CKPT", help="Add the frozen weights that trainable_only left out from this.")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add an adapter into its base, for a plain model.")] = False,
    dtype: Annotated[_Type | None, typer.Option(help="Cast the weights to this type.")] = None,
    force: Force = False,
    as_json: AsJson = False,
    processor: Processor = None,
) -> None:
    """Write the weights as safetensors. Several checkpoints are averaged.

    For a transformers or peft model, a folder also gets what from_pretrained needs, and the run's tokenizer.
    """
    from ..checkpoint.tools.export import export

    with stdout_kept_clean():
        options: dict[str, Any] = {"raw": raw, "base": base, "merge": merge, "dtype": dtype and dtype.value}
        report = export(checkpoints, out, force=force, processor=_build_processor(processor), **options)
    if as_json:
        print_json(report)
    else:
        source = report["sources"][0] if len(checkpoints) == 1 else f"the mean of {len(checkpoints)} checkpoints"
        added = [f"For from_pretrained, the folder has {', '.join(report['added'])}."] if report["added"] else []
        say(f"Wrote {report['tensors']} tensors to {report['file']}, from {source}.", *added, *report["notes"])


def _build_processor(name: str | None) -> CheckpointProcessor | None:
    """Build the processor that `--processor` names. None stands for the default one."""
    if name is None:
        return None
    from ..builder.build import build
    from ..builder.registry import IMPORTABLE
    from ..checkpoint.processor import CheckpointProcessor
    from ..config.paths import ConfigPath

    place = ConfigPath(("--processor",))
    processor = build(name, IMPORTABLE, place)
    if not isinstance(processor, CheckpointProcessor):
        raise place.error(f"{name} is not a subclass of CheckpointProcessor.")
    return processor


def _change(change: Mapping[str, Any]) -> str:
    """One difference of a `diff` report in words."""
    side = change.get("only_in")
    if side:
        return f"only in {side.upper()}" + (f": {as_text(change[side])}" if side in change else "")
    if "max_abs_diff" in change:
        return f"by up to {change['max_abs_diff']:.3g}"
    return f"{change['a']} -> {change['b']}"
