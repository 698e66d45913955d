"""What a report says: its tables, Pareto fronts, summary and notes, in no particular layout."""
