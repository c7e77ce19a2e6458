"""All that the paper's commands never need. The five files and support/ run without this folder."""
