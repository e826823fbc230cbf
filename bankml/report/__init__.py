"""Tables, plots and pages, made from the records that bankml.bench returns."""
