"""The first stage: one exchange of class statistics, which a run stores."""
