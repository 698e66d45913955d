"""`qbench ship`: searches, rounds, writes and scores the best standard file for a budget."""
