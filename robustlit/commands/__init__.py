"""What the commands do: build the parts that a config names, run them, and write the run folder."""
