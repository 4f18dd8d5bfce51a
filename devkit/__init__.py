"""Reads data sets as samples. It needs no torch, command line or drawing."""
