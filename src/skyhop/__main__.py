"""`python -m skyhop` is the `skyhop` command."""

from skyhop.cli.main import main

main()
