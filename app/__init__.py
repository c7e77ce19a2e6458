"""The chores around the five top-level files: flags, files, folders and printing.

Nothing here is needed to understand the method, and nothing here is a public interface.
"""
