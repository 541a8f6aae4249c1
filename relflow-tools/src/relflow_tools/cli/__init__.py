"""The commands. Each imports its work when it runs, so that `relflow --help` stays fast."""

import typer

import relflow as rf
from relflow_tools.cli import backtest, draft, evaluate, export, infer, models, monitor, nest, report, serve
from relflow_tools.cli.options import command

_COMMANDS = (
    draft.draft,
    nest.nest,
    infer.infer,
    models.fit,
    evaluate.evaluate,
    models.predict,
    models.inspect,
    report.report,
    report.explain,
    backtest.backtest,
    monitor.monitor,
    export.export,
    serve.serve,
)


@rf.hookimpl
def relflow_commands(app: typer.Typer) -> None:
    for function in _COMMANDS:
        app.command()(command(function))
