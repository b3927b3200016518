"""Train robust image classifiers, and bracket any classifier's robustness between proof and attack."""
