"""Run every benchmark, each in a process of its own."""

import subprocess
import sys

from benchmarks.harness import argument_parser

TOPICS = ("features", "readers", "bounds", "smoothing", "attacks", "corruptions", "groups")

data = argument_parser(__doc__).parse_args().data
for topic in TOPICS:
    print(f"\n## {topic}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{topic}", "--data", str(data)], check=True)
