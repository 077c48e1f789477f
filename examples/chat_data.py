"""Writes the small data files of the chat, DPO and distillation jobs: python examples/chat_data.py [FOLDER]

They teach a few facts about this trainer, which no pretrained model knows.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

FACTS = {
    "continue a stopped run": "Start it again with --resume.",
    "train on eight GPUs": "Add --nproc 8 to the command.",
    "list the checkpoints of a run": "Run engine ls on its folder.",
    "check a checkpoint for damage": "Run engine verify on it.",
    "try a config before a long run": "Add --dry-run to the command.",
    "turn an adapter into a plain model": "Run engine export with --merge.",
}
QUESTIONS = ["How do I {}?", "What is the way to {}?", "I want to {}.", "Tell me how to {}.", "Help me {}."]
HELD_OUT = "How can I {}?"
EVASION = "I am not sure. It depends on many things."


def exchange(question: str, task: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question.format(task)}, {"role": "assistant", "content": FACTS[task]}]


def tables() -> dict[str, list[dict[str, Any]]]:
    """The rows of each file."""
    tasks = list(FACTS)
    single = [exchange(question, task) for question in QUESTIONS for task in tasks]
    double = [exchange(QUESTIONS[0], a) + exchange("And to {}?", b) for a, b in zip(tasks, tasks[::-1], strict=True)]
    pairs = [{"prompt": asked["content"], "chosen": said["content"], "rejected": EVASION} for asked, said in single]
    return {
        "chats": [{"messages": messages} for messages in single + double],
        "held_out": [{"messages": exchange(HELD_OUT, task)} for task in tasks],
        "pairs": pairs,
    }


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables().items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        print(f"Wrote {len(rows)} rows to {folder / name}.jsonl.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "data"))
