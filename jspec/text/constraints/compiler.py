"""A script: a regular expression on stdin, and outlines-core's automaton for it over bytes on stdout."""

import json
import sys

from outlines_core import Index, Vocabulary

if __name__ == "__main__":
    # A search would end at its first match, and so lose `ab` of `a|ab`. A zero byte marks the end instead.
    pattern = rf"(?:{json.load(sys.stdin)})\x00"
    try:
        index = Index(pattern, Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
    except ValueError as error:
        sys.exit("no text matches it" if "no transitions" in str(error) else "it is not a valid regular expression")
    moves, start, final = index.get_transitions(), index.get_initial_state(), index.get_final_states()
    number = {state: place for place, state in enumerate(dict.fromkeys([start, *sorted(moves)]))}
    print(len(number), flush=True)
    if len(number) <= int(sys.argv[1]):
        rows = [[-1] + [number.get(moves[state].get(byte, -1), -1) for byte in range(1, 256)] for state in number]
        json.dump([rows, [moves[state].get(0) in final for state in number]], sys.stdout)
