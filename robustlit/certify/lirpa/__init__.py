"""The auto_LiRPA engine. It is given the captured graph, and never traces the network's own code."""
