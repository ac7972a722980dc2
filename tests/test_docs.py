"""The manual names all that users can meet."""

from pathlib import Path

import graphreplay as gr
from graphreplay import adapters, compat
from graphreplay.reasons import FIXES

DOCS = Path(__file__).parent.parent / "docs"


def test_every_kind_of_reason_is_listed():
    text = (DOCS / "guarantees.md").read_text()
    assert [kind for kind in FIXES if f"`{kind}`" not in text] == []


def test_every_public_name_is_described():
    text = "".join((DOCS / page).read_text() for page in ("api.md", "manual.md", "migrating.md", "frameworks.md"))
    assert [name for name in (*gr.__all__, *compat.__all__, *adapters.__all__) if name not in text] == []
