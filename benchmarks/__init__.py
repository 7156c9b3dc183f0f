"""Speed and memory, as ratios from one run. Not installed; see docs/results.md."""
