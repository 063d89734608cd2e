"""The context encoders, each with the pair head that it was published with."""
