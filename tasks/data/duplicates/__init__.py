"""Finds recordings that share samples, and decides which of those duplicates invalidate the scores.

Where one machine holds both recordings, `sample_search` compares their samples. Between a lab's sites, which
show each other no samples, the server compares `residual_hashes`. `leaks` judges the matches of both.
"""
