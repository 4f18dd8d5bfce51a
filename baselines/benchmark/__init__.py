"""The benchmark of the post-processing stages. It needs no torch.

`splits.py` selects the frames. `fit.py` and `tuning.py` fit the stages on validation frames,
`score.py` scores them on test frames, and `results.py` defines the content of `results.json`.
"""
