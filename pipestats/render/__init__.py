"""A Report as text, JSON, HTML or a trace."""

from pipestats.render.html import fragment, page
from pipestats.render.plain import as_json, as_text
from pipestats.render.trace import trace

__all__ = ["as_json", "as_text", "fragment", "page", "trace"]
