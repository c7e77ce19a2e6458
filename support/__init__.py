"""What the five files need around the lesson. Each file here can be taken on trust by its name."""
