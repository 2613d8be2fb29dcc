"""The `fedslim` command. Its modules only parse arguments and print."""
