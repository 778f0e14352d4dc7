"""One HTML page, and a CSV file, about a run or a sweep."""
