"""Users' own files: their formats and columns, and the tables that `summarize` writes."""
