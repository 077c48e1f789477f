"""From files of text to rows of tokens: `Chat`, and `engine tokenize`.

A row of a file (`files.py`) becomes a conversation (`formats.py`), and that becomes text with scored spans
(`template.py`). `cache.py` keeps their tokens, `packing.py` lays those out in rows, and `dataset.py` serves them.
"""
