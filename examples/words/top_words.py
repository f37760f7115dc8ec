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
        last_words = result.stderr.strip().rpartition("\n")[2]
        print(f"{result.body}: {last_words or result.cause}", file=sys.stderr)
is_whole = app.wait()
app.finish()
for word, times in sorted(total.items(), key=lambda entry: (-entry[1], entry[0]))[:10]:
    print(times, word)
sys.exit(0 if is_whole else 1)
