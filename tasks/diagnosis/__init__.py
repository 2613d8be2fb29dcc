"""Diagnosis from class statistics: the sites' statistics, the server's fit, and the decision."""
