"""The user's texts and tables, in and out."""
