"""Tables, plots and the HTML page. `advjax.report.plots` serves notebooks and scripts too."""
