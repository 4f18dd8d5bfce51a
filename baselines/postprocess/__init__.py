"""The post-processing stages of the TAS-NIR paper: temperature scaling, NIR fusion and a dense CRF.

They follow any network. `pipeline.py` names their settings, and `stages.py` applies them.
"""
