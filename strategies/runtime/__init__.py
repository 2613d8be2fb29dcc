"""What every method runs on: messages, the exchange with the sites, and checkpoints."""
