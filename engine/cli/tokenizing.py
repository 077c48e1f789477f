"""The command `tokenize`."""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path
from typing import Annotated

import typer

from .arguments import AsJson
from .output import print_json, say, stdout_kept_clean

commands = typer.Typer()

_FILES_HELP = "JSON lines, JSON arrays or Parquet files with a document in each row, or .txt files with one each."


@commands.command()
def tokenize(
    files: Annotated[list[str], typer.Argument(metavar="FILES...", help=_FILES_HELP)],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    tokenizer: Annotated[str, typer.Option(metavar="NAME", help="A name on the Hugging Face hub, or a folder.")],
    field: Annotated[str, typer.Option(metavar="KEY", help="The key of a row's text.")] = "text",
    as_json: AsJson = False,
) -> None:
    """Write documents as files of tokens for TokenDataset, each with the end token after it."""
    from ..integrations.chat import corpus

    with stdout_kept_clean():
        report = corpus.tokenize(files, out, tokenizer, field)
    if as_json:
        print_json(report)
        return
    pattern = json.dumps(os.path.join(glob.escape(str(out)), "*.npy"), ensure_ascii=False)
    say(
        f"Wrote {report['tokens']:,} tokens of {report['documents']:,} documents to {out}. To train on them:",
        f"  train: {{type: TokenDataset, files: {pattern}, length: 1024, eos: {report['eos']}}}",
    )
