"""The task, its labels, clips and windows, and the simulated rig."""
