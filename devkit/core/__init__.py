"""The sample API. It knows no data set."""
