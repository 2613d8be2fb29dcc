"""The training loop, and the data and the device that it runs on."""
