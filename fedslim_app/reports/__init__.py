"""HTML pages, figures and tables for runs, diagnoses and monitors."""
