"""DFed-LT: each round, a temporary centre averages the weights of its peers."""
