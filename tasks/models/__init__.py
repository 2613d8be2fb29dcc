"""Networks: one branch for each sensor, and a head."""
