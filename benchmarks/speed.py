"""Times loopdt beside d3rlpy and Hugging Face, and writes the tables of docs/speed.md."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import speed_tables
from race import Side
from speed_rows import SECTIONS

RESULTS = Path(__file__).parent / "results" / "speed.json"


class Bench:
    def __init__(self, stack, words):
        self.words = words
        self.folder = Path(stack.enter_context(TemporaryDirectory()))
        self.sides = Side("own"), Side("d3rl"), Side("hugging_face"), Side("logs")
        self.own, self.d3rlpy, self.hugging_face, self.logs = map(stack.enter_context, self.sides)
        self.machine = ", ".join(side.result("version") for side in self.sides[:3])
        self.bfloat16 = "with bfloat16" in self.machine

    def chosen(self, rows):
        return [(title, row) for title, row in rows.items() if any(w in title for w in self.words)]

    def peers(self, plain=True):
        """Hugging Face has only the `plain` model, from vectors to continuous actions."""
        return {"d3rlpy": self.d3rlpy} | ({"Hugging Face": self.hugging_face} if plain else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rows", nargs="+", default=[""], help="Only titles with these words.")
    arguments = parser.parse_args()
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with ExitStack() as stack:
        bench = Bench(stack, arguments.rows)
        print(bench.machine)
        for name in arguments.only:
            if saved.get(name, {}).get("machine") != bench.machine or not any(bench.words):
                saved[name] = {"machine": bench.machine, "rows": {}}
            for title, row in SECTIONS[name](bench):
                saved[name]["rows"][title] = {key: float(f"{row[key]:.4g}") for key in row}
                print(name, title, speed_tables.cells(row, speed_tables.COLUMNS[name]), flush=True)
                for side in bench.sides:
                    side.forget()
                RESULTS.write_text(json.dumps(saved, indent=1) + "\n")
                speed_tables.PAGE.write_text(speed_tables.page(saved), encoding="utf-8")


if __name__ == "__main__":
    main()
