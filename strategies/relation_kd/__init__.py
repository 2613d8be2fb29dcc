"""RelationKD: sites upload descriptors, and the server trains a teacher and slims a student."""

# The values of `stages` in result.json.
STATISTICS_STAGE, STUDENT_STAGES = "statistics", ("teacher", "student")
