"""An element's fields: `flatten` finds their values, and `summary` turns those into statistics."""
