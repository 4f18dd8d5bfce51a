"""`python -m tasnir_a2d2` is the `a2d2` command."""

from tasnir_a2d2.cli import main

main(prog_name="a2d2")
