"""The `relflow` command. Plugins add their own commands through the hook `relflow_commands`."""
