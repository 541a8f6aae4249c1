"""Times `relflow nest` on the retail lines, and checks its records against the three retail tables.

    python -m benchmarks.nesting DATA

DATA is the folder that has retail/flat.parquet, and train, validate and test.parquet beside it.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SPEC = Path(__file__).parent.parent / "examples" / "retail.yaml"
SECONDS = 15
TOLERANCE = 0.01 + 1e-9


def differences(ours: pa.Array, theirs: pa.Array, place: str) -> list[str]:
    if pa.types.is_struct(theirs.type):
        names = [field.name for field in theirs.type]
        return [each for name in names for each in differences(ours.field(name), theirs.field(name), f"{place}/{name}")]
    if pa.types.is_list(theirs.type):
        if not ours.value_lengths().equals(theirs.value_lengths()):
            return [f"{place} (lengths)"]
        return differences(ours.flatten(), theirs.flatten(), place)
    if pa.types.is_floating(theirs.type):
        same = np.allclose(*(each.to_numpy(zero_copy_only=False) for each in (ours, theirs)), rtol=0, atol=TOLERANCE)
    else:
        same = ours.cast(theirs.type).equals(theirs)
    return [] if same else [place]


def read(path: Path) -> pa.Array:
    table = pq.read_table(path).sort_by([("customer_id", "ascending"), ("cutoff", "ascending")])
    return table.to_struct_array().combine_chunks()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    retail = parser.parse_args().data / "retail"
    with tempfile.TemporaryDirectory() as out:
        command = Path(sys.executable).with_name("relflow")
        start = time.perf_counter()
        subprocess.run(
            [command, "nest", SPEC, "--table", f"lines={retail / 'flat.parquet'}", "--out", out],
            check=True,
            stdout=sys.stderr,
        )
        seconds = time.perf_counter() - start
        wrong = []
        for split in ("train", "validate", "test"):
            ours, theirs = (read(folder / f"{split}.parquet") for folder in (Path(out), retail))
            wrong += differences(ours, theirs, split) if len(ours) == len(theirs) else [f"{split} (rows)"]
    print(f"{seconds:.1f} s (limit {SECONDS}). Differences: {', '.join(wrong) or 'none'}.")
    sys.exit(bool(wrong) or seconds >= SECONDS)


if __name__ == "__main__":
    main()
