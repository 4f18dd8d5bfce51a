"""The stages of the TAS-NIR method, which follow any network: temperature, fusion and CRF."""
