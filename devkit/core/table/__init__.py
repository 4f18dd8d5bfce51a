"""The table that has one row for each frame.

`measures` reads the values of one frame, and `records` runs it in parallel and caches the results.
`columns` derives the columns from them, `condition` parses the SQL of `where`, and `frame_table`
joins these parts. Worker processes import only `measures`, so they start without Polars.
"""
