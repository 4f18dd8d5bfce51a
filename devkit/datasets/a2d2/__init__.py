"""The reader of A2D2's files, in the layout and formats that Audi publishes."""
