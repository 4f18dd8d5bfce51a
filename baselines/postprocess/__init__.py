"""The post-processing stages of the TAS-NIR paper: temperature scaling, NIR fusion and a dense CRF.

They follow any network, and need no torch. `pipeline.py` names their settings, `stages.py` holds
what was fitted, and `runner.py` applies it to a frame.
"""
