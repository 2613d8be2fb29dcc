"""`python -m fedslim` is the `fedslim` command."""

from fedslim.cli.main import main

main()
