"""Speed and memory, as ratios from one run. Not installed; see docs/performance.md."""
