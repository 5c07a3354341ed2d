"""What a value, an operator and a graph are. Importing it registers no operator."""
