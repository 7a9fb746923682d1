"""Input ranges: the flags' grammar, the free axes that they name, and bands."""
