"""The `advjax` command: the only place that knows of configs."""
