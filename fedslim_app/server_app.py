"""The ServerApp of `fedslim run`: runs the job whose settings the launcher has prepared."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedslim_app.settings import RunSettings
from tasks.process import process_settings

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Runs the job that the run config describes."""
    with process_settings():
        from fedslim_app.run.job import run_job  # loads torch, while Ray starts its actors

        run_job(grid, RunSettings.resolve(context.run_config))
