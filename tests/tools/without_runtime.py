"""Uses the tools where torch, the runtime and the datatypes are missing, and prints what came of it as JSON."""

import json
from pathlib import Path

import importlib_metadata
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import relflow as rf
import relflow_tools as tools
from relflow.cli.main import build

COMMANDS = {
    "nest": "spec.yaml --out nested.parquet",
    "predict": "m.onnx records.parquet --out scores.jsonl --retain customer --reasons 2 --against many.parquet "
    "--postprocess steps:flagged",
    "inspect": "m.onnx",
    "infer": "records.parquet --target age",
    "fit": "records.parquet --target age --out new.relflow",
    "evaluate": "m.relflow records.parquet",
    "report": "m.relflow records.parquet --out page.html",
    "explain": "m.onnx many.parquet --row 0 --json",
    "backtest": "spec.yaml",
    "monitor": "m.onnx many.parquet --train many.parquet --out drift.html",
    "export": "m.relflow --out new.onnx",
    "serve": "m.relflow --port 0",
}
CALLS = {
    "fit": lambda: tools.fit("records.parquet", "new.relflow", target="age"),
    "infer": lambda: tools.infer("records.parquet", "age"),
    "load_schema": lambda: tools.load_schema("schema.yaml"),
    "inspect": lambda: tools.inspect("m.relflow"),
    "predict": lambda: tools.predict("m.relflow", "records.parquet", "saved.csv"),
    "score": lambda: tools.score("m.relflow", {}),
    "RelflowClassifier": lambda: tools.RelflowClassifier().fit([[0], [1]], [0, 1]),
}


def refusal(call):
    try:
        call()
    except rf.RelflowError as error:
        return str(error)


def main():
    installed = importlib_metadata.entry_points
    importlib_metadata.entry_points = lambda group: [] if group == "relflow.datatypes" else installed(group=group)
    asked, app = json.loads(Path("asked.json").read_text()), build()
    commands = {
        name: CliRunner().invoke(app, [name, *arguments.split()], catch_exceptions=False)
        for name, arguments in COMMANDS.items()
    }
    with TestClient(tools.create_app("m.onnx")) as client:
        served = client.post("/score", json={"at": asked["at"], "tables": asked["tables"]}).json()
    found = {
        "commands": {name: [done.exit_code, done.output] for name, done in commands.items()},
        "refusals": {name: refusal(call) for name, call in CALLS.items()},
        "misspelt": refusal(lambda: tools.predict("n.onnx", "records.parquet", "none.csv")),
        "scored": tools.score("m.onnx", asked["tables"], at=asked["at"]),
        "explained": commands["explain"].stdout,
        "served": served["predictions"],
        "frame": tools.predict_frame("m.onnx", "records.parquet")["y.probability"].tolist(),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
