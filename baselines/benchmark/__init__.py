"""The benchmark of the post-processing stages.

`fit.py` fits and tunes the stages on validation frames, `score.py` scores them on test frames, and
`results.py` defines the content of `results.json`.
"""
