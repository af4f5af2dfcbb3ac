"""The stores' directories, and the locks on them. Nothing here imports numpy."""
