"""The tests import from here, and some libraries install a package of the same name."""
