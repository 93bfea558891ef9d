"""Times jax_cudnn beside its peers on one GPU, and checks the results that it times."""

import argparse
import dataclasses
import importlib
import json
import sys
import traceback
from pathlib import Path

from measure import Row, jax, torch

SUITES = ("rnn", "ctc", "conv", "norm")  # Each is a module bench_<suite> with ROWS: name -> function giving a Row.


def describe(row: Row) -> str:
    times = ", ".join(f"{name} {ms:.3f}" for name, ms in (row.ours | row.peers).items())
    notes = ", ".join(f"{name} {v:.3g}" if isinstance(v, float) else f"{name} {v}" for name, v in row.notes.items())
    target = f" (target {row.target}{'' if row.ratio >= row.target else ', SHORT'})" if row.target else ""
    return f"{row.name}: ratio {row.ratio:.2f}{target} | ms: {times} | {notes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--rows", nargs="+", help="only the rows with these names")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    setting = {"card": jax.devices()[0].device_kind, "jax": jax.__version__, "torch": torch.__version__}
    setting["cudnn"] = str(torch.backends.cudnn.version())
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    rows, failed = [], []
    for suite in options.suites:
        for name, measure_row in importlib.import_module(f"bench_{suite}").ROWS.items():
            if not options.rows or name in options.rows:
                try:
                    row = measure_row()
                except Exception:
                    traceback.print_exc()
                    failed.append(name)
                    continue
                print(describe(row), flush=True)
                rows.append({"suite": suite, "ratio": row.ratio, **dataclasses.asdict(row)})
                if options.json:
                    options.json.write_text(json.dumps({**setting, "rows": rows}, indent=1) + "\n")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
