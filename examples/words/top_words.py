"""Prints the ten commonest words of the given files."""

import os
import sys
from collections import Counter

import scalebox

app = scalebox.start(os.path.dirname(os.path.abspath(__file__)))
app.add(map(os.path.abspath, sys.argv[1:]))
total: Counter[str] = Counter()
for result in app.results():
    if result.ok:
        total.update(result.json())
    else:
        print(f"{result.body}: {result.stderr.strip().splitlines()[-1]}", file=sys.stderr)
app.finish()
for word, times in sorted(total.items(), key=lambda entry: (-entry[1], entry[0]))[:10]:
    print(times, word)
