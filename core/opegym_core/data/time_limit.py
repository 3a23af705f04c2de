"""What is taken on trust when only end flags tell a table's episodes apart."""

#: A note of the log, which results repeat as an assumption. Saved logs are matched by these words.
NO_TIME_LIMIT = (
    "No time limit cut an episode short without a flag. If one did, its rows have run on into "
    "the next episode: give horizon= to split them."
)
