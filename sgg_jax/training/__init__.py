"""The one trainer that serves every model."""
