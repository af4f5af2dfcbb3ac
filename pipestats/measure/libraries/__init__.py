"""One file per library, holding both rules for its types.

Each has `rule_for(cls)`, which gives None for a type that it leaves to Python's rules.
"""
