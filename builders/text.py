"""Builds a plain text file, or a folder of them. See docs/text.md."""

import shardwright
from shardwright.sources.text import TextOptions, text_source


class Text(shardwright.Builder):
    """Plain text, with an example for each line, paragraph or file."""

    VERSION = "1.0.0"
    OPTIONS = TextOptions

    def source(self, root: str) -> shardwright.Source:
        return text_source(root, self.options, self.settings.split_fractions)
