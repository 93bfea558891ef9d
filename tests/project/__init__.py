"""What the project promises: its manual, public names and stored formats."""
